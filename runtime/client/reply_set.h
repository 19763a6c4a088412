// The state behind a future.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "rankherd/future.h"

namespace grpc {
class Alarm;
}

namespace rankherd {

// Counts this thread, for as long as it lives, among those that may yet make a call. A deadlock
// through the driver is proven only while all of them wait.
void CountAsCaller();

class ReplySet final : public internal::Replies, public std::enable_shared_from_this<ReplySet> {
 public:
  // What the replies are to.
  struct Calls {
    std::string role;
    std::string method;
    int first_rank = 0;
    // Tells the worker of that index that nobody waits for its reply.
    std::function<void(size_t)> withdraw = nullptr;
  };

  explicit ReplySet(size_t count);
  ~ReplySet() override;

  // Before the set is shared with a future.
  void Describe(Calls calls) { calls_ = std::move(calls); }

  void Deliver(size_t index, internal::Payload payload);
  void DeliverEarly(size_t index, internal::Payload payload);
  // The first error sticks. Once all replies are there, it is too late for one.
  void Fail(const absl::Status& error);
  // Whether a call has failed. One that was only given up may still succeed.
  bool failed();

  // When this set settles, so does `joined` if this one has failed, and otherwise its entry
  // `index`.
  void Feed(const std::shared_ptr<ReplySet>& joined, size_t index);

  bool WaitFor(absl::Duration timeout) override;
  absl::StatusOr<std::vector<internal::Payload>> Get() override;
  std::vector<std::pair<int, internal::Payload>> TakeEarly() override;
  void Cancel() override;
  void ExpireIn(absl::Duration timeout) override;

 private:
  bool Settled() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return missing_ == 0 || !error_.ok(); }
  void EndWaits(int all, int for_ever) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void AnnounceIfSettled() ABSL_LOCKS_EXCLUDED(mutex_);
  // `what` is as in "was cancelled".
  void GiveUp(absl::StatusCode code, std::string_view what) ABSL_LOCKS_EXCLUDED(mutex_);

  Calls calls_;
  absl::Mutex mutex_;
  std::vector<internal::Payload> payloads_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::pair<int, internal::Payload>> early_ ABSL_GUARDED_BY(mutex_);
  size_t missing_ ABSL_GUARDED_BY(mutex_);
  absl::Status error_ ABSL_GUARDED_BY(mutex_);
  bool given_up_ ABSL_GUARDED_BY(mutex_) = false;
  // Threads that the vitals show as waiting for this, and of them, those with no timeout.
  int waiters_ ABSL_GUARDED_BY(mutex_) = 0;
  int waiters_for_ever_ ABSL_GUARDED_BY(mutex_) = 0;
  // It, or a set that feeds it, has a deadline.
  bool expires_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::unique_ptr<grpc::Alarm>> alarms_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::pair<std::weak_ptr<ReplySet>, size_t>> fed_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rankherd
