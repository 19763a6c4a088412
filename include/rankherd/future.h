// This file defines Future, which holds the result of actor calls that may still be running.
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

// Replies collects the serialized replies to a set of calls. It is ready once the last reply or the
// first error has arrived.
class Replies {
 public:
  virtual ~Replies() = default;
  virtual bool WaitFor(absl::Duration timeout) = 0;
  virtual absl::StatusOr<std::vector<Payload>> Get() = 0;
  // Returns the partial results that are new since the last call, each with the index of its call.
  virtual std::vector<std::pair<int, Payload>> TakeEarly() = 0;
  virtual void Cancel() = 0;
  virtual void ExpireIn(absl::Duration timeout) = 0;
  virtual void OnReady(std::function<void()> callback) = 0;
};

std::shared_ptr<Replies> FailedReplies(const absl::Status& error);
std::shared_ptr<Replies> JoinReplies(std::vector<std::shared_ptr<Replies>> all);
absl::Status AwaitAll(const std::vector<Replies*>& all);
int AwaitAny(const std::vector<Replies*>& all);

struct FutureParts {
  template <class Future>
  static Replies* Of(const Future& future) {
    return future.replies_.get();
  }

  template <class Future>
  static const std::shared_ptr<Replies>& SharedOf(const Future& future) {
    return future.replies_;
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

// A Future is the result of one or more actor calls. It is copyable and thread-safe. Destroying a
// future does not cancel its calls.
template <class T>
class [[nodiscard]] Future {
 public:
  // Futures come from actor handles; this constructor is not part of the API.
  Future(std::shared_ptr<internal::Replies> replies, std::function<absl::StatusOr<T>()> get)
      : replies_(std::move(replies)), get_(std::move(get)) {}

  // Returns a future that has already failed with `error`, without any call being made.
  static Future Failed(const absl::Status& error) {
    return {internal::FailedReplies(error), [error] { return error; }};
  }

  // Waits for every reply, and returns the value. If a rank fails, Get() returns that error at
  // once, because the other ranks may be blocked on the failed one. If the driver returns the
  // error, the job fails and names that rank.
  absl::StatusOr<T> Get() const { return get_(); }

  // Waits for at most `timeout`, and returns whether the future is ready, so that Get() would not
  // block.
  bool WaitFor(absl::Duration timeout) const { return replies_->WaitFor(timeout); }

  // Calls `callback` once the future is ready, or at once if it already is. Keep a copy of the
  // future until then. The callback may run on a thread that delivers replies, so it should only
  // pass the news on: it must not block, call an actor or call Get(). See also ready_queue.h.
  void OnReady(std::function<void()> callback) const { replies_->OnReady(std::move(callback)); }

  // Fails this future and its copies with CANCELLED, unless the future is already ready. A call to
  // a single rank is dropped if it has not started. A call to several ranks always runs, so that
  // the ranks' collectives still match. A running method can check ActorContext::cancelled().
  void Cancel() const { replies_->Cancel(); }

  // Sets a deadline, and returns this future. After `timeout` the calls are cancelled, and the
  // future fails with a DEADLINE_EXCEEDED error that lists the ranks that have not replied. Use the
  // status code to tell a timeout or a cancellation from an actor's error. The structured error of
  // a timeout or a cancellation names no culprit.
  //
  // A deadline is not needed to catch a hang, because a hang fails the job anyway and names its
  // cause.
  Future WithTimeout(absl::Duration timeout) const {
    replies_->ExpireIn(timeout);
    return *this;
  }

  // Returns the partial results that the actors have sent with ActorContext::SendEarly() since the
  // last call to TakeEarly(). It does not block. Each result is paired with the index that its call
  // has among the replies.
  template <class Message>
  absl::StatusOr<std::vector<std::pair<int, Message>>> TakeEarly() const {
    std::vector<std::pair<int, Message>> results;
    for (const auto& [index, payload] : replies_->TakeEarly()) {
      if (!results.emplace_back(index, Message()).second.ParseFromString(*payload))
        return absl::DataLossError("an early result is not of the type that was asked for");
    }
    return results;
  }

  // Returns a future of `convert(value)`. `convert` runs inside Get(), and only if the calls
  // succeed.
  template <class Convert, class U = std::invoke_result_t<Convert, T>>
  Future<U> Then(Convert convert) const {
    return {replies_, [get = get_, convert = std::move(convert)]() -> absl::StatusOr<U> {
              absl::StatusOr<T> value = get();
              if (!value.ok()) return value.status();
              return convert(*std::move(value));
            }};
  }

  // Works like Then(), but takes a function that returns a StatusOr.
  template <class Convert, class U = typename std::invoke_result_t<Convert, T>::value_type>
  Future<U> AndThen(Convert convert) const {
    return Then<Convert, U>(std::move(convert));
  }

 private:
  friend struct internal::FutureParts;

  std::shared_ptr<internal::Replies> replies_;
  std::function<absl::StatusOr<T>()> get_;
};

// Returns a future of the values of all `futures`. It fails as soon as one of them fails, and
// cancelling it cancels them all.
template <class T>
Future<std::vector<T>> AllOf(std::vector<Future<T>> futures) {
  std::vector<std::shared_ptr<internal::Replies>> parts;
  parts.reserve(futures.size());
  for (const Future<T>& future : futures) parts.push_back(internal::FutureParts::SharedOf(future));
  const std::shared_ptr<internal::Replies> joined = internal::JoinReplies(std::move(parts));
  return {joined, [joined, futures = std::move(futures)]() -> absl::StatusOr<std::vector<T>> {
            if (const auto settled = joined->Get(); !settled.ok()) return settled.status();
            std::vector<T> values;
            values.reserve(futures.size());
            for (const Future<T>& future : futures) {
              absl::StatusOr<T> value = future.Get();
              if (!value.ok()) return value.status();
              values.push_back(*std::move(value));
            }
            return values;
          }};
}

// Waits until all futures have succeeded, or returns the error of the first that fails. Use it when
// the actors behind several futures wait for each other, because Get() on one future would not see
// another future's error.
template <class... Values>
absl::Status AwaitAll(const Future<Values>&... futures) {
  return internal::AwaitAll({internal::FutureParts::Of(futures)...});
}

template <class T>
absl::Status AwaitAll(const std::vector<Future<T>>& futures) {
  return internal::AwaitAll(internal::FutureParts::OfEach(futures));
}

// Waits until any future has succeeded or failed, and returns the lowest index of a future that is
// ready. It returns -1 if no futures are given.
template <class... Values>
int AwaitAny(const Future<Values>&... futures) {
  return internal::AwaitAny({internal::FutureParts::Of(futures)...});
}

template <class T>
int AwaitAny(const std::vector<Future<T>>& futures) {
  return internal::AwaitAny(internal::FutureParts::OfEach(futures));
}

}  // namespace rankherd
