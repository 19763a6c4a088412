// ReplySet is the shared state behind a Future. It collects the replies to one set of calls, and is
// settled once all replies or the first error have arrived.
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

// Counts the current thread, until it exits, among the threads that may make actor calls. A
// deadlock that involves the driver is proven only while all of those threads are waiting.
void CountAsCaller();

// Makes CountAsCaller() ignore the current thread. This is for a thread that acts only on replies
// and on behalf of counted threads, and that never waits for a future.
void DoNotCountAsCaller();

class ReplySet final : public internal::Replies, public std::enable_shared_from_this<ReplySet> {
 public:
  // Calls describes the calls whose replies this set collects.
  struct Calls {
    // The role is empty if the set's entries are not the replies of ranks.
    std::string role = {};
    std::string method = {};
    int first_rank = 0;
    // This function cancels the call with the given index at its worker.
    std::function<void(size_t)> cancel = nullptr;
  };

  explicit ReplySet(size_t count);
  ~ReplySet() override;

  // Records which calls the set belongs to. Call it before the set is shared with a future.
  void Describe(Calls calls) { calls_ = std::move(calls); }

  // Sets a function that the destructor calls, on any thread, with the replies that have come and
  // the error of a failed call. Calls keep their set alive until they have their replies.
  using Farewell = std::function<void(const std::vector<internal::Payload>&, const absl::Status&)>;
  void OnDestruction(Farewell farewell) { farewell_ = std::move(farewell); }

  void Deliver(size_t index, internal::Payload payload);
  void DeliverEarly(size_t index, internal::Payload payload);
  // Fails the set. It has no effect if the set has already failed, or already has all its replies.
  void Fail(const absl::Status& error);
  // Returns whether a call has failed. A cancellation or a timeout does not count, because the call
  // may still succeed in the worker.
  bool failed();

  // A set expires if it is sure to settle by some deadline. A thread that waits for such a set is
  // not part of a deadlock.
  bool expires();
  void MarkAsExpiring();

  // Forwards this set's result to `joined`, for AwaitAll() and AwaitAny(). If this set fails,
  // `joined` fails too. If it succeeds, entry `index` of `joined` is delivered.
  void ForwardTo(const std::shared_ptr<ReplySet>& joined, size_t index);

  bool WaitFor(absl::Duration timeout) override;
  absl::StatusOr<std::vector<internal::Payload>> Get() override;
  std::vector<std::pair<int, internal::Payload>> TakeEarly() override;
  void Cancel() override;
  void ExpireIn(absl::Duration timeout) override;
  void OnReady(std::function<void()> callback) override;

 private:
  bool Settled() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return missing_ == 0 || !error_.ok(); }
  void EndWaits(int all, int untimed) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void AnnounceIfSettled() ABSL_LOCKS_EXCLUDED(mutex_);
  // Fails the set with `code`, and cancels the calls that have no reply. `what` is a phrase for the
  // error message, such as "was cancelled".
  void GiveUp(absl::StatusCode code, std::string_view what) ABSL_LOCKS_EXCLUDED(mutex_);

  Calls calls_;
  Farewell farewell_;
  absl::Mutex mutex_;
  std::vector<internal::Payload> payloads_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::pair<int, internal::Payload>> early_ ABSL_GUARDED_BY(mutex_);
  size_t missing_ ABSL_GUARDED_BY(mutex_);
  absl::Status error_ ABSL_GUARDED_BY(mutex_);
  bool given_up_ ABSL_GUARDED_BY(mutex_) = false;
  // The number of threads that the vitals show as waiting for this set, and the number of those
  // that wait without a timeout.
  int waiters_ ABSL_GUARDED_BY(mutex_) = 0;
  int untimed_waiters_ ABSL_GUARDED_BY(mutex_) = 0;
  // Whether this set, or a set that forwards its result to this one, has a deadline.
  bool expires_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::unique_ptr<grpc::Alarm>> alarms_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::pair<std::weak_ptr<ReplySet>, size_t>> dependents_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::function<void()>> callbacks_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rankherd
