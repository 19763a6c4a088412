// The result of calls that may still be running.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace rankherd {
namespace internal {

using Payload = std::shared_ptr<const std::string>;

// The serialized replies to a set of calls. Settled by the last reply or the first error.
class Replies {
 public:
  virtual ~Replies() = default;
  virtual bool WaitFor(absl::Duration timeout) = 0;
  virtual absl::StatusOr<std::vector<Payload>> Get() = 0;
  // Each with the index of its call.
  virtual std::vector<std::pair<int, Payload>> TakeEarly() = 0;
  virtual void Cancel() = 0;
  virtual void ExpireIn(absl::Duration timeout) = 0;
};

std::shared_ptr<Replies> FailedReplies(const absl::Status& error);
absl::Status AwaitAll(const std::vector<Replies*>& all);
int AwaitAny(const std::vector<Replies*>& all);

struct FutureParts {
  template <class Future>
  static Replies* Of(const Future& future) {
    return future.replies_.get();
  }

  template <class Futures>
  static std::vector<Replies*> OfEach(const Futures& futures) {
    std::vector<Replies*> all;
    all.reserve(futures.size());
    for (const auto& future : futures) all.push_back(Of(future));
    return all;
  }
};

}  // namespace internal

// Copyable and thread-safe. Dropping a future does not stop its calls.
template <class T>
class [[nodiscard]] Future {
 public:
  // Futures come from actor handles; this constructor is not part of the API.
  Future(std::shared_ptr<internal::Replies> replies, std::function<absl::StatusOr<T>()> get)
      : replies_(std::move(replies)), get_(std::move(get)) {}

  // One that has failed before any call was made.
  static Future Failed(const absl::Status& error) {
    return {internal::FailedReplies(error), [error] { return error; }};
  }

  // Waits for every reply. The first error returns at once, since the other ranks may be waiting
  // for the one that failed. Returned from the driver, it fails the job and names that rank.
  absl::StatusOr<T> Get() const { return get_(); }

  // Waits up to `timeout`, and says whether Get() would now return at once.
  bool WaitFor(absl::Duration timeout) const { return replies_->WaitFor(timeout); }

  // Unless it is settled, fails this future and its copies as CANCELLED. A call to one rank is
  // dropped if it has not begun. A call to a whole gang always runs, so that its collectives line
  // up. A method that runs can ask ActorContext::cancelled().
  void Cancel() const { replies_->Cancel(); }

  // Has it cancelled after `timeout`, as DEADLINE_EXCEEDED with the ranks that have not replied.
  // Tell either from an actor's error by the status's code; its structured error has no culprit.
  // No deadline is needed to catch a hang: that fails the job anyway, and names its cause.
  Future WithTimeout(absl::Duration timeout) const {
    replies_->ExpireIn(timeout);
    return *this;
  }

  // What the actors have sent with ActorContext::SendEarly() since the last time, without waiting.
  // Each comes with the place that its call has among the replies.
  template <class Message>
  absl::StatusOr<std::vector<std::pair<int, Message>>> TakeEarly() const {
    std::vector<std::pair<int, Message>> results;
    for (const auto& [index, payload] : replies_->TakeEarly()) {
      if (!results.emplace_back(index, Message()).second.ParseFromString(*payload))
        return absl::DataLossError("an early result is not of the type that was asked for");
    }
    return results;
  }

  // A future of `convert(value)`. The function runs inside Get(), and only on success.
  template <class Convert, class U = std::invoke_result_t<Convert, T>>
  Future<U> Then(Convert convert) const {
    return {replies_, [get = get_, convert = std::move(convert)]() -> absl::StatusOr<U> {
              absl::StatusOr<T> value = get();
              if (!value.ok()) return value.status();
              return convert(*std::move(value));
            }};
  }

  // Like Then(), for a function that returns a StatusOr.
  template <class Convert, class U = typename std::invoke_result_t<Convert, T>::value_type>
  Future<U> AndThen(Convert convert) const {
    return Then<Convert, U>(std::move(convert));
  }

 private:
  friend struct internal::FutureParts;

  std::shared_ptr<internal::Replies> replies_;
  std::function<absl::StatusOr<T>()> get_;
};

// Waits until all calls have succeeded, or until any has failed. Use it where the actors of several
// futures wait for each other: Get() on one of them would not see the other's error.
template <class... Values>
absl::Status AwaitAll(const Future<Values>&... futures) {
  return internal::AwaitAll({internal::FutureParts::Of(futures)...});
}

template <class T>
absl::Status AwaitAll(const std::vector<Future<T>>& futures) {
  return internal::AwaitAll(internal::FutureParts::OfEach(futures));
}

// Waits until one has succeeded or failed, and returns the place of the first such; -1 for none.
template <class... Values>
int AwaitAny(const Future<Values>&... futures) {
  return internal::AwaitAny({internal::FutureParts::Of(futures)...});
}

template <class T>
int AwaitAny(const std::vector<Future<T>>& futures) {
  return internal::AwaitAny(internal::FutureParts::OfEach(futures));
}

}  // namespace rankherd
