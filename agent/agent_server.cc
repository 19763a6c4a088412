#include "agent/agent_server.h"

#include "common/rpc/rpc.h"
#include "common/status.h"

namespace rankherd {
namespace {

// The node's own workers and those of its buddy have one connection each, and more for a moment
// while a job is restored.
constexpr int kMaxAgentConnections = 4096;

}  // namespace

class AgentServer::Listener final : public wire::Agent::Service {
 public:
  using Context = grpc::ServerContext;
  using Empty = google::protobuf::Empty;

  explicit Listener(const AgentServer& owner)
      : node_(owner.node_), snapshots_(owner.snapshots_), gathers_(owner.gathers_) {}

  ~Listener() override {
    if (rpc_.server != nullptr) rpc_.server->Shutdown(std::chrono::system_clock::now());
  }

  absl::Status Start(const std::string& host) {
    RH_ASSIGN(rpc_, StartRpcServer({{.host = host}, node_.identity, kMaxAgentConnections}, *this));
    return absl::OkStatus();
  }
  std::string address() const { return rpc_.address.ToString(); }

  grpc::Status Begin(Context* context, const wire::BeginShard* request,
                     wire::ShardBuffer* reply) override {
    return Serve(context, [&] { return Into(reply, snapshots_.Begin(*request)); });
  }
  grpc::Status Write(Context* context, const wire::ShardBytes* request, Empty* /*reply*/) override {
    return Serve(context, [&] { return snapshots_.Write(*request); });
  }
  grpc::Status Seal(Context* context, const wire::SealedShard* request, Empty* /*reply*/) override {
    return Serve(context, [&] { return snapshots_.Seal(*request); });
  }
  grpc::Status List(Context* context, const wire::ListShards* request,
                    wire::ShardList* reply) override {
    return Serve(context,
                 [&] { return Into<wire::ShardList>(reply, snapshots_.List(request->job())); });
  }
  grpc::Status Read(Context* context, const wire::ShardBytes* request,
                    wire::ShardBytes* reply) override {
    return Serve(context, [&] { return Into(reply, snapshots_.Read(*request)); });
  }
  grpc::Status Keep(Context* context, const wire::KeepSnapshots* request,
                    Empty* /*reply*/) override {
    return Serve(context, [&] {
      snapshots_.Keep(*request);
      return absl::OkStatus();
    });
  }
  grpc::Status FetchGathered(Context* context, const wire::GatherId* request,
                             wire::Gathered* reply) override {
    return Serve(context, [&] {
      while (!context->IsCancelled()) {
        if (const auto found = gathers_.Await(*request, absl::Milliseconds(100)))
          return Into<wire::Gathered>(reply, *found);
      }
      return absl::CancelledError();
    });
  }

 private:
  grpc::Status Serve(const Context* context, absl::FunctionRef<absl::Status()> serve) const {
    const absl::Status allowed = CheckToken(*context, node_.token);
    return ToGrpc(allowed.ok() ? serve() : allowed);
  }

  template <class Reply>
  static absl::Status Into(Reply* reply, absl::StatusOr<Reply> result) {
    RH_ASSIGN(*reply, std::move(result));
    return absl::OkStatus();
  }

  const Node& node_;
  SnapshotStore& snapshots_;
  GatherCache& gathers_;
  RpcServer rpc_;
};

AgentServer::AgentServer(const Node& node, SnapshotStore& snapshots, GatherCache& gathers)
    : node_(node), snapshots_(snapshots), gathers_(gathers) {}

AgentServer::~AgentServer() = default;

absl::StatusOr<std::string> AgentServer::ListenOn(const std::string& host) {
  if (!listeners_.contains(host)) {
    auto listener = std::make_unique<Listener>(*this);
    RH_TRY(listener->Start(host));
    listeners_[host] = std::move(listener);
  }
  return listeners_.at(host)->address();
}

}  // namespace rankherd
