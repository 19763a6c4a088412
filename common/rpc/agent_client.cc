#include "common/rpc/agent_client.h"

#include "common/rpc/unary_call.h"
#include "common/status.h"
#include "common/text.h"

namespace rankherd {

class AgentClient::Connection {
 public:
  using Calls = class wire::Agent::Stub::async;

  Connection(const wire::AgentAddress& agent, std::string token, absl::Duration patience,
             std::stop_token stop)
      : name_(absl::StrCat("the agent of node ", agent.node(), " at ", agent.address())),
        token_(std::move(token)),
        patience_(patience),
        stop_(std::move(stop)),
        stub_(
            wire::Agent::NewStub(OpenChannel(agent.address(), TrustOfNode(agent.certificate())))) {}

  template <class Request, class Reply>
  absl::StatusOr<Reply> Call(UnaryMethod<Calls, Request, Reply> method, Request request) const {
    absl::StatusOr<Reply> reply =
        CallUnary(stub_, method, std::move(request), token_, patience_, stop_);
    if (reply.ok() || stop_.stop_requested()) return reply;
    const absl::Status& status = reply.status();
    if (absl::IsDeadlineExceeded(status))
      return Unreachable("it has been silent for " + Rounded(patience_));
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
  const std::shared_ptr<wire::Agent::Stub> stub_;
};

AgentClient::AgentClient(const wire::AgentAddress& agent, std::string token,
                         absl::Duration patience, std::stop_token stop)
    : connection_(
          std::make_shared<Connection>(agent, std::move(token), patience, std::move(stop))) {}

absl::StatusOr<wire::ShardBuffer> AgentClient::Begin(const wire::BeginShard& request) const {
  return connection_->Call<wire::BeginShard, wire::ShardBuffer>(&Connection::Calls::Begin, request);
}

absl::Status AgentClient::Write(wire::ShardBytes request) const {
  return connection_
      ->Call<wire::ShardBytes, google::protobuf::Empty>(&Connection::Calls::Write,
                                                        std::move(request))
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
