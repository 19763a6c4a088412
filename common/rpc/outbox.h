// Outbox writes the envelopes of one stream in order, without making their senders wait for the
// network.
#pragma once

#include <functional>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "common/rpc/framing.h"

namespace rankherd {

// This class is thread-safe.
class Outbox {
 public:
  using Write = std::function<void(const wire::Frame&)>;

  // Queues the envelope for the thread in Serve(). Once the outbox is closed, it is dropped.
  void Push(Envelope envelope);

  // Works like Push(), but writes a small envelope on this thread if no other is on its way, which
  // saves waking a thread. Call it only if the peer has read all earlier envelopes, because the
  // write then cannot block.
  void PushAlone(Envelope envelope);

  // Passes frames to `write` until the outbox is closed and drained.
  void Serve(const Write& write);
  void Close();

 private:
  bool HasWork() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return !is_writing_ && (is_closed_ || !queue_.empty());
  }
  // Releases the lock while it writes.
  void WriteNow(const std::vector<Envelope>& envelopes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  absl::Mutex mutex_;
  std::vector<Envelope> queue_ ABSL_GUARDED_BY(mutex_);
  // This is null unless a thread is in Serve().
  const Write* write_ ABSL_GUARDED_BY(mutex_) = nullptr;
  bool is_writing_ ABSL_GUARDED_BY(mutex_) = false;
  bool is_closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace rankherd
