#include "controller/service.h"

#include <thread>

#include "common/status.h"

namespace rankherd {
namespace {

template <class T>
absl::Status Fill(T* reply, absl::StatusOr<T> result) {
  RH_ASSIGN(*reply, std::move(result));
  return absl::OkStatus();
}

}  // namespace

grpc::Status ControllerService::Guarded(const grpc::ServerContext* context,
                                        absl::FunctionRef<absl::Status()> handle) const {
  const absl::Status authorized = CheckToken(*context, token_);
  return ToGrpc(authorized.ok() ? handle() : authorized);
}

grpc::Status ControllerService::Submit(grpc::ServerContext* context,
                                       const wire::Submission* submission, wire::JobId* id) {
  return Guarded(context, [&] { return Fill(id->mutable_id(), shell_.Submit(*submission)); });
}

grpc::Status ControllerService::Cancel(grpc::ServerContext* context, const wire::JobId* id,
                                       google::protobuf::Empty* /*reply*/) {
  return Guarded(context, [&] { return shell_.Cancel(id->id()); });
}

grpc::Status ControllerService::Status(grpc::ServerContext* context, const wire::JobId* id,
                                       v1::ClusterStatus* status) {
  return Guarded(context, [&] { return Fill(status, shell_.Describe(id->id())); });
}

grpc::Status ControllerService::Watch(grpc::ServerContext* context,
                                      const wire::WatchRequest* request, wire::JobUpdate* update) {
  return Guarded(context, [&] { return Fill(update, shell_.Watch(*request)); });
}

grpc::Status ControllerService::ReadLog(grpc::ServerContext* context,
                                        const wire::LogRequest* request, wire::LogChunk* chunk) {
  return Guarded(context, [&] { return Fill(chunk, shell_.ReadLog(*request)); });
}

grpc::Status ControllerService::ReadStacks(grpc::ServerContext* context, const wire::JobId* id,
                                           wire::Stacks* stacks) {
  return Guarded(context, [&] { return Fill(stacks, shell_.ReadStacks(id->id())); });
}

grpc::Status ControllerService::Attach(
    grpc::ServerContext* context,
    grpc::ServerReaderWriter<wire::AgentCommand, wire::AgentMessage>* stream) {
  return Guarded(context, [&]() -> absl::Status {
    wire::AgentMessage message;
    if (!stream->Read(&message)) return absl::UnavailableError("the agent made no offer");
    const wire::NodeOffer offer = message.offer();
    if (offer.protocol() != kProtocolVersion) {
      return Invalid("the agent speaks protocol ", offer.protocol(), " and the controller ",
                     kProtocolVersion, "; run the same version of rankherd on both");
    }
    AgentConnection connection = {.outbox = {}, .hang_up = [context] { context->TryCancel(); }};
    RH_ASSIGN(const AgentId agent, shell_.Attach(offer, connection));
    const std::jthread writer([&] {
      connection.outbox.Drain([&](const wire::AgentCommand& command) { stream->Write(command); });
    });
    while (stream->Read(&message)) shell_.Receive(agent, std::exchange(message, {}));
    shell_.Detach(agent);
    connection.outbox.Close();
    return absl::OkStatus();
  });
}

}  // namespace rankherd
