// The state behind a future.
#pragma once

#include <functional>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "rankherd/future.h"

namespace rankherd {

class ReplySet final : public internal::Replies {
 public:
  explicit ReplySet(size_t count) : payloads_(count), missing_(count) {}

  void Deliver(size_t index, internal::Payload payload);
  // The first error sticks.
  void Fail(const absl::Status& error);

  bool WaitFor(absl::Duration timeout) override;
  absl::StatusOr<std::vector<internal::Payload>> Get() override;
  void OnSettled(std::function<void(const absl::Status&)> callback) override;

 private:
  bool Settled() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return missing_ == 0 || !error_.ok(); }
  void RunCallbacksIfSettled() ABSL_LOCKS_EXCLUDED(mutex_);

  absl::Mutex mutex_;
  std::vector<internal::Payload> payloads_ ABSL_GUARDED_BY(mutex_);
  size_t missing_ ABSL_GUARDED_BY(mutex_);
  absl::Status error_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::function<void(const absl::Status&)>> callbacks_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rankherd
