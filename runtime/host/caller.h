// Caller is a worker's end of one driver's stream. It queues the replies to that driver, and
// remembers which calls the driver has cancelled.
#pragma once

#include <atomic>
#include <cstdint>
#include <set>

#include "absl/synchronization/mutex.h"
#include "common/rpc/outbox.h"

namespace rankherd {

// This class is thread-safe.
class Caller {
 public:
  void Cancel(int64_t call) {
    const absl::MutexLock lock(mutex_);
    cancelled_.insert(call);
  }

  // Returns whether the driver has cancelled this call. Calls run in the order of their ids, so
  // this also forgets the cancellations of earlier calls.
  bool HasCancelled(int64_t call) {
    const absl::MutexLock lock(mutex_);
    cancelled_.erase(cancelled_.begin(), cancelled_.lower_bound(call));
    return cancelled_.contains(call);
  }

  void CountCall() { ++unanswered_; }

  // Sends the last reply to a call that has been counted.
  void Answer(Envelope reply) {
    // A driver that made this call while no other was open has been reading its replies.
    const bool is_alone = --unanswered_ == 0 && std::exchange(was_alone_, true);
    if (unanswered_ > 0) was_alone_ = false;
    is_alone ? replies_.PushAlone(std::move(reply)) : replies_.Push(std::move(reply));
  }

  Outbox& replies() { return replies_; }

 private:
  Outbox replies_;
  std::atomic<int64_t> unanswered_ = 0;
  // Whether the last answer left no call open. Only the main thread uses this.
  bool was_alone_ = true;
  absl::Mutex mutex_;
  std::set<int64_t> cancelled_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rankherd
