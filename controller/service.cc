#include "controller/service.h"

#include "common/status.h"

namespace rankherd {
namespace {

absl::StatusOr<google::protobuf::Empty> NoReply(const absl::Status& status) {
  RH_TRY(status);
  return google::protobuf::Empty();
}

}  // namespace

template <class Request, class Reply, class Handle>
grpc::Status ControllerService::Answer(const Context* context, Call<Request, Reply>* call,
                                       Handle handle) const {
  if (const absl::Status authorized = CheckToken(*context, token_); !authorized.ok())
    return ToGrpc(authorized);
  Request request;
  if (!call->Read(&request))
    return ToGrpc(
        Invalid("the request is malformed, or has more than ", kMaxRequestBytes >> 20, " MiB"));
  const absl::StatusOr<Reply> reply = handle(request);
  if (reply.ok()) call->Write(*reply);
  return ToGrpc(reply.status());
}

grpc::Status ControllerService::StreamedSubmit(Context* context,
                                               Call<wire::Submission, wire::JobId>* call) {
  return Answer(context, call, [&](const auto& submission) -> absl::StatusOr<wire::JobId> {
    wire::JobId id;
    RH_ASSIGN(*id.mutable_id(), shell_.Submit(submission));
    return id;
  });
}

grpc::Status ControllerService::StreamedCancel(Context* context,
                                               Call<wire::CancelRequest, Empty>* call) {
  return Answer(context, call,
                [&](const auto& request) { return NoReply(shell_.Cancel(request)); });
}

grpc::Status ControllerService::StreamedStatus(Context* context,
                                               Call<wire::StatusRequest, v1::ClusterStatus>* call) {
  return Answer(context, call, [&](const auto& request) { return shell_.Describe(request); });
}

grpc::Status ControllerService::StreamedWatch(Context* context,
                                              Call<wire::WatchRequest, wire::JobUpdate>* call) {
  return Answer(context, call, [&](const auto& request) { return shell_.Watch(request); });
}

grpc::Status ControllerService::StreamedReadLog(Context* context,
                                                Call<wire::LogRequest, wire::LogChunk>* call) {
  return Answer(context, call, [&](const auto& request) { return shell_.ReadLog(request); });
}

grpc::Status ControllerService::StreamedReadStacks(Context* context,
                                                   Call<wire::JobId, wire::Stacks>* call) {
  return Answer(context, call, [&](const auto& id) { return shell_.ReadStacks(id.id()); });
}

grpc::Status ControllerService::StreamedDrain(Context* context,
                                              Call<wire::DrainRequest, Empty>* call) {
  return Answer(context, call, [&](const auto& request) { return NoReply(shell_.Drain(request)); });
}

grpc::Status ControllerService::StreamedInspectNodes(
    Context* context, Call<wire::Inspects, wire::Inspections>* call) {
  return Answer(context, call, [&](const auto& inspects) { return shell_.InspectNodes(inspects); });
}

grpc::Status ControllerService::StreamedIntroduce(Context* context,
                                                  Call<Empty, wire::ControllerFacts>* call) {
  return Answer(context, call, [&](const Empty& /*request*/) { return facts_; });
}

grpc::Status ControllerService::StreamedLeave(Context* context,
                                              Call<wire::Departure, Empty>* call) {
  return Answer(context, call, [&](const auto& departure) {
    shell_.Leave({departure.node(), departure.incarnation()});
    return Empty();
  });
}

AgentReactor* ControllerService::Attach(grpc::CallbackServerContext* context) {
  return ServeAgent(*context, shell_, CheckToken(*context, token_));
}

}  // namespace rankherd
