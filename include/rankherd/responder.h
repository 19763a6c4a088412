// This file defines Responder, with which an actor replies to a call after its method has returned.
// Such an actor can serve many calls at once, as a reward or a tool must.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "google/protobuf/message_lite.h"

namespace rankherd {
namespace internal {

class DeferredCall {
 public:
  virtual ~DeferredCall() = default;
  virtual void Finish(absl::StatusOr<std::string> reply) = 0;
  virtual void ExpectWithin(absl::Duration limit, std::string_view what) = 0;
  // The worker's main thread calls `cancel` if the caller cancels the call, and `stack` for the
  // stack trace of a call that has missed its deadline.
  virtual void Watch(std::function<void()> cancel, std::function<std::string()> stack) = 0;
};

template <class Reply>
absl::StatusOr<std::string> SerializeReply(const absl::StatusOr<Reply>& reply) {
  if (!reply.ok()) return reply.status();
  std::string serialized;
  if (reply->SerializeToString(&serialized)) return serialized;
  return absl::OutOfRangeError("the reply exceeds protobuf's limit of 2 GiB");
}

}  // namespace internal

// A Responder is copyable and thread-safe. Its call has a deadline, and the job fails as
// WORKER_HUNG if the call has no reply by then. If every copy is destroyed without a reply, the
// call fails at once. The work behind a deferred reply must not run collectives.
template <class Reply>
class Responder {
 public:
  // Responders come from the worker; this constructor is not part of the API.
  explicit Responder(std::shared_ptr<internal::DeferredCall> call) : call_(std::move(call)) {}

  // Replies to the call. Only the first reply counts.
  void Send(const absl::StatusOr<Reply>& reply) const {
    call_->Finish(internal::SerializeReply(reply));
  }

  // Moves the call's deadline to `limit` from now. `what` appears in status and errors, as in
  // "waiting for the judge".
  void ExpectWithin(absl::Duration limit, std::string_view what) const {
    call_->ExpectWithin(limit, what);
  }

 private:
  std::shared_ptr<internal::DeferredCall> call_;
};

}  // namespace rankherd
