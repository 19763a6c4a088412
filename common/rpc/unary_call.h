// This file makes one gRPC call that always returns, whatever the network does.
//
// gRPC's own deadlines are not enough for that. A call that has expired or been cancelled still
// does not end while the socket refuses the rest of its request, which lasts for many minutes after
// a link has broken. They would also run on while the caller is suspended.
#pragma once

#include <functional>
#include <memory>
#include <stop_token>
#include <string_view>
#include <utility>

#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "common/detached.h"
#include "common/observer_clock.h"
#include "common/rpc/rpc.h"

namespace rankherd {

// `Calls` is the class `async` of a service's stub.
template <class Calls, class Request, class Reply>
using UnaryMethod = void (Calls::*)(grpc::ClientContext*, const Request*, Reply*,
                                    std::function<void(grpc::Status)>);

// Returns DEADLINE_EXCEEDED if there is no reply within `patience`, and CANCELLED once `stop` is
// requested.
template <class Stub, class Calls, class Request, class Reply>
absl::StatusOr<Reply> CallUnary(const std::shared_ptr<Stub>& stub,
                                UnaryMethod<Calls, Request, Reply> method, Request request,
                                std::string_view token, absl::Duration patience,
                                const std::stop_token& stop = {}) {
  constexpr absl::Duration kPeriod = absl::Milliseconds(100);
  struct Call {
    grpc::ClientContext context;
    Request request;
    Reply reply;
    absl::Status status;
    absl::Notification done;
  };
  const auto call = std::make_shared<Call>();
  PresentToken(call->context, token);
  call->request = std::move(request);
  (stub->async()->*method)(&call->context, &call->request, &call->reply,
                           [call = call.get()](const grpc::Status& outcome) {
                             call->status = FromGrpc(outcome);
                             call->done.Notify();
                           });
  const std::stop_callback cancel(stop, [&] { call->context.TryCancel(); });
  ObserverClock clock(absl::Now());
  for (absl::Duration waited; !call->done.WaitForNotificationWithTimeout(kPeriod);) {
    waited += clock.Advance(absl::Now());
    if (waited < patience && !stop.stop_requested()) continue;
    call->context.TryCancel();
    if (!call->done.WaitForNotificationWithTimeout(kPeriod))
      RunDetached([stub, call] { call->done.WaitForNotification(); });
    return stop.stop_requested() ? absl::CancelledError() : absl::DeadlineExceededError("");
  }
  if (call->status.ok()) return std::move(call->reply);
  return stop.stop_requested() ? absl::CancelledError() : call->status;
}

}  // namespace rankherd
