// Caller is a worker's end of one driver's stream. It queues the replies to that driver, and
// remembers which calls the driver has cancelled.
#pragma once

#include <cstdint>
#include <set>

#include "absl/synchronization/mutex.h"
#include "common/mailbox.h"
#include "common/rpc/framing.h"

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

  Mailbox<Envelope>& replies() { return replies_; }

 private:
  Mailbox<Envelope> replies_;
  absl::Mutex mutex_;
  std::set<int64_t> cancelled_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rankherd
