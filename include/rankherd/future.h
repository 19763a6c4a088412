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
  // Runs `callback` once, when it settles or at once if it has. The callback must not block.
  virtual void OnSettled(std::function<void(const absl::Status&)> callback) = 0;
  // Each with the index of its call.
  virtual std::vector<std::pair<int, Payload>> TakeEarly() = 0;
};

absl::Status AwaitAll(const std::vector<Replies*>& all);

}  // namespace internal

// Copyable and thread-safe. Dropping a future does not stop its calls.
template <class T>
class [[nodiscard]] Future {
 public:
  // Futures come from actor handles; this constructor is not part of the API.
  Future(std::shared_ptr<internal::Replies> replies, std::function<absl::StatusOr<T>()> get)
      : replies_(std::move(replies)), get_(std::move(get)) {}

  // Waits for every reply. The first error returns at once, since the other ranks may be waiting
  // for the one that failed. Returned from the driver, it fails the job and names that rank.
  absl::StatusOr<T> Get() const { return get_(); }

  // Waits up to `timeout`, and says whether Get() would now return at once.
  bool WaitFor(absl::Duration timeout) const { return replies_->WaitFor(timeout); }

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

 private:
  template <class... Values>
  friend absl::Status AwaitAll(const Future<Values>&... futures);

  std::shared_ptr<internal::Replies> replies_;
  std::function<absl::StatusOr<T>()> get_;
};

// Waits until all calls have succeeded, or until any has failed. Use it where the actors of several
// futures wait for each other: Get() on one of them would not see the other's error.
template <class... Values>
absl::Status AwaitAll(const Future<Values>&... futures) {
  return internal::AwaitAll({futures.replies_.get()...});
}

}  // namespace rankherd
