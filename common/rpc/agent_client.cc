#include "common/rpc/agent_client.h"

#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "common/observer_clock.h"
#include "common/rpc/rpc.h"
#include "common/status.h"
#include "common/text.h"

namespace rankherd {

class AgentClient::Connection {
 public:
  using Calls = class wire::Agent::Stub::async;
  template <class Request, class Reply>
  using Method = void (Calls::*)(grpc::ClientContext*, const Request*, Reply*,
                                 std::function<void(grpc::Status)>);

  Connection(const wire::AgentAddress& agent, std::string token, absl::Duration patience,
             std::stop_token stop)
      : name_(absl::StrCat("the agent of node ", agent.node(), " at ", agent.address())),
        token_(std::move(token)),
        patience_(patience),
        stop_(std::move(stop)),
        stub_(
            wire::Agent::NewStub(OpenChannel(agent.address(), TrustOfNode(agent.certificate())))) {}

  template <class Request, class Reply>
  absl::StatusOr<Reply> Call(Method<Request, Reply> method, const Request& request) const {
    grpc::ClientContext context;
    PresentToken(context, token_);
    Reply reply;
    absl::Status status;
    absl::Notification done;
    (stub_->async()->*method)(&context, &request, &reply, [&](const grpc::Status& outcome) {
      status = FromGrpc(outcome);
      done.Notify();
    });
    const std::stop_callback cancel(stop_, [&] { context.TryCancel(); });
    // gRPC's own deadline would run on while the job is suspended.
    ObserverClock clock(absl::Now());
    absl::Duration waited;
    while (!done.WaitForNotificationWithTimeout(absl::Milliseconds(100))) {
      waited += clock.Advance(absl::Now());
      if (waited >= patience_) context.TryCancel();
    }
    if (status.ok()) return reply;
    if (stop_.stop_requested()) return absl::CancelledError();
    if (waited >= patience_) return Unreachable("it has been silent for " + Rounded(patience_));
    if (absl::IsUnavailable(status) || absl::IsCancelled(status))
      return Unreachable(status.message());
    return Prefixed(name_, status);
  }

 private:
  absl::Status Unreachable(std::string_view why) const {
    return ToStatus(
        MakeError(v1::Error::NETWORK_FAULT,
                  absl::StrCat("there is no connection to ", name_, ": ", why),
                  "Check that the job's nodes can reach that address; `agent --address` sets it."),
        absl::StatusCode::kUnavailable);
  }

  const std::string name_;
  const std::string token_;
  const absl::Duration patience_;
  const std::stop_token stop_;
  const std::unique_ptr<wire::Agent::Stub> stub_;
};

AgentClient::AgentClient(const wire::AgentAddress& agent, std::string token,
                         absl::Duration patience, std::stop_token stop)
    : connection_(
          std::make_shared<Connection>(agent, std::move(token), patience, std::move(stop))) {}

absl::StatusOr<wire::ShardBuffer> AgentClient::Begin(const wire::BeginShard& request) const {
  return connection_->Call<wire::BeginShard, wire::ShardBuffer>(&Connection::Calls::Begin, request);
}

absl::Status AgentClient::Write(const wire::ShardBytes& request) const {
  return connection_
      ->Call<wire::ShardBytes, google::protobuf::Empty>(&Connection::Calls::Write, request)
      .status();
}

absl::Status AgentClient::Seal(const wire::SealedShard& shard) const {
  return connection_
      ->Call<wire::SealedShard, google::protobuf::Empty>(&Connection::Calls::Seal, shard)
      .status();
}

absl::StatusOr<wire::ShardList> AgentClient::List(const std::string& job) const {
  wire::ListShards request;
  request.set_job(job);
  return connection_->Call<wire::ListShards, wire::ShardList>(&Connection::Calls::List, request);
}

absl::Status AgentClient::Read(const wire::ShardBuffer& buffer, int64_t offset,
                               std::span<char> into) const {
  wire::ShardBytes request;
  *request.mutable_buffer() = buffer;
  for (int64_t done = 0; done < std::ssize(into); done += request.size()) {
    request.set_offset(offset + done);
    request.set_size(std::min(kMaxChunkBytes, std::ssize(into) - done));
    RH_ASSIGN(const wire::ShardBytes reply, (connection_->Call<wire::ShardBytes, wire::ShardBytes>(
                                                &Connection::Calls::Read, request)));
    reply.data().copy(&into[done], request.size());
  }
  return absl::OkStatus();
}

absl::Status AgentClient::Keep(const wire::KeepSnapshots& request) const {
  return connection_
      ->Call<wire::KeepSnapshots, google::protobuf::Empty>(&Connection::Calls::Keep, request)
      .status();
}

absl::StatusOr<wire::Gathered> AgentClient::FetchGathered(const wire::GatherId& id) const {
  return connection_->Call<wire::GatherId, wire::Gathered>(&Connection::Calls::FetchGathered, id);
}

}  // namespace rankherd
