#include "cli/controller_client.h"

#include <chrono>

#include "common/rpc.h"
#include "common/status.h"
#include "common/token.h"

namespace rankherd {

struct ControllerClient::Connection {
  template <class Request, class Reply>
  absl::StatusOr<Reply> Call(grpc::Status (wire::Controller::Stub::*method)(grpc::ClientContext*,
                                                                            const Request&, Reply*),
                             const Request& request) const {
    grpc::ClientContext context;
    PresentToken(context, token);
    context.set_deadline(std::chrono::system_clock::now() + std::chrono::seconds(15));
    Reply reply;
    absl::Status status = FromGrpc((*stub.*method)(&context, request, &reply));
    if (status.ok()) return reply;
    if (absl::IsDeadlineExceeded(status)) {
      return absl::DeadlineExceededError(
          absl::StrCat("the controller at ", address, " did not answer in 15 s"));
    }
    if (absl::IsUnavailable(status) || absl::IsCancelled(status)) {
      return absl::UnavailableError(
          absl::StrCat("no controller answers at ", address,
                       "; start one, or name yours with --controller or RANKHERD_CONTROLLER"));
    }
    return status;
  }

  std::string address;
  std::string token;
  std::unique_ptr<wire::Controller::Stub> stub;
};

namespace {

wire::JobId IdOf(const std::string& job) {
  wire::JobId id;
  id.set_id(job);
  return id;
}

}  // namespace

absl::StatusOr<ControllerClient> ControllerClient::For(const std::string& address) {
  RH_ASSIGN(const Address parsed, Address::Parse(address));
  auto connection = std::make_shared<Connection>();
  connection->address = parsed.ToString();
  RH_ASSIGN(connection->token, LoadToken());
  connection->stub = wire::Controller::NewStub(OpenChannel(connection->address));
  return ControllerClient(std::move(connection));
}

absl::StatusOr<std::string> ControllerClient::Submit(const wire::Submission& submission) const {
  RH_ASSIGN(const wire::JobId id, connection_->Call(&wire::Controller::Stub::Submit, submission));
  return id.id();
}

absl::Status ControllerClient::Cancel(const std::string& job) const {
  return connection_->Call(&wire::Controller::Stub::Cancel, IdOf(job)).status();
}

absl::StatusOr<v1::ClusterStatus> ControllerClient::Status(const std::string& job) const {
  return connection_->Call(&wire::Controller::Stub::Status, IdOf(job));
}

absl::StatusOr<wire::JobUpdate> ControllerClient::Watch(const std::string& job,
                                                        int64_t next_note) const {
  wire::WatchRequest request;
  request.set_job(job);
  request.set_next_note(next_note);
  return connection_->Call(&wire::Controller::Stub::Watch, request);
}

absl::StatusOr<wire::LogChunk> ControllerClient::ReadLog(const std::string& job,
                                                         const std::string& actor,
                                                         int64_t offset) const {
  wire::LogRequest request;
  request.set_job(job);
  request.set_actor(actor);
  request.set_offset(offset);
  return connection_->Call(&wire::Controller::Stub::ReadLog, request);
}

absl::StatusOr<wire::Stacks> ControllerClient::ReadStacks(const std::string& job) const {
  return connection_->Call(&wire::Controller::Stub::ReadStacks, IdOf(job));
}

}  // namespace rankherd
