// The state behind a future.
#pragma once

#include <functional>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "rankherd/future.h"

namespace rankherd {

// Counts this thread, for as long as it lives, among those that may yet make a call. A deadlock
// through the driver is proven only while all of them wait.
void CountAsCaller();

class ReplySet final : public internal::Replies {
 public:
  explicit ReplySet(size_t count) : payloads_(count), missing_(count) {}

  void Deliver(size_t index, internal::Payload payload);
  void DeliverEarly(size_t index, internal::Payload payload);
  // The first error sticks.
  void Fail(const absl::Status& error);

  bool WaitFor(absl::Duration timeout) override;
  absl::StatusOr<std::vector<internal::Payload>> Get() override;
  void OnSettled(std::function<void(const absl::Status&)> callback) override;
  std::vector<std::pair<int, internal::Payload>> TakeEarly() override;

 private:
  bool Settled() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return missing_ == 0 || !error_.ok(); }
  void EndWaits(int all, int for_ever) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void RunCallbacksIfSettled() ABSL_LOCKS_EXCLUDED(mutex_);

  absl::Mutex mutex_;
  std::vector<internal::Payload> payloads_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::pair<int, internal::Payload>> early_ ABSL_GUARDED_BY(mutex_);
  size_t missing_ ABSL_GUARDED_BY(mutex_);
  absl::Status error_ ABSL_GUARDED_BY(mutex_);
  // Threads that the vitals show as waiting for this, and of them, those with no timeout.
  int waiters_ ABSL_GUARDED_BY(mutex_) = 0;
  int waiters_for_ever_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<std::function<void(const absl::Status&)>> callbacks_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rankherd
