#include "runtime/host/worker.h"

#include <memory>
#include <optional>
#include <thread>

#include "common/log.h"
#include "common/mailbox.h"
#include "common/rpc/framing.h"
#include "common/rpc/rpc.h"
#include "rankherd/actor.h"
#include "rankherd/progress.h"
#include "runtime/agent_link.h"
#include "runtime/host/actor_host.h"
#include "runtime/vitals.h"

namespace rankherd {
namespace {

// The driver needs only one connection. The others are for the agents' probes of the network.
constexpr int kMaxWorkerConnections = 256;

// A QueuedCall whose `caller` is null only wakes the main thread, or tells it to reset the worker.
struct QueuedCall {
  Envelope call = {};
  std::shared_ptr<Caller> caller = nullptr;
  bool reset = false;
};

// Waits for the next entries of `queue`. While calls with deferred replies are open, the worker
// watches their deadlines itself, so it declares a wait that the controller never times out.
std::vector<QueuedCall> NextCalls(Mailbox<QueuedCall>& queue, DeferredCalls& deferred) {
  if (deferred.empty()) return queue.Take();
  std::optional<DeclaredWait> wait;
  std::string declared;
  while (true) {
    std::vector<QueuedCall> calls = queue.TakeWithin(DeferredCalls::kCheckPeriod);
    const std::string doing = deferred.CheckDeadlines();
    if (!calls.empty()) return calls;
    if (std::exchange(declared, doing) != doing) wait.emplace(absl::InfiniteDuration(), doing);
  }
}

class WorkerService final : public wire::Worker::Service {
 public:
  WorkerService(Mailbox<QueuedCall>& queue, const AgentLink& link) : queue_(queue), link_(link) {}

  grpc::Status Calls(grpc::ServerContext* context,
                     grpc::ServerReaderWriter<wire::Frame, wire::Frame>* stream) override {
    if (const absl::Status status = CheckToken(*context, link_.assignment().token()); !status.ok())
      return ToGrpc(status);
    const auto caller = std::make_shared<Caller>();
    Outbox& replies = caller->replies();
    const std::jthread writer(
        [&] { replies.Serve([&](const wire::Frame& frame) { stream->Write(frame); }); });
    FrameReader reader;
    ++Vitals::page().callers;
    for (wire::Frame frame; stream->Read(&frame);) {
      for (Envelope& call : reader.Read(frame)) {
        if (call.header.has_cancel()) {
          caller->Cancel(call.header.id());
          queue_.Push({std::move(call), caller});
        } else if (call.header.attempt() == link_.attempt()) {
          Vitals::Get().CountCall();
          caller->CountCall();
          queue_.Push({std::move(call), caller});
        }
      }
    }
    --Vitals::page().callers;
    replies.Close();
    return grpc::Status::OK;
  }

 private:
  Mailbox<QueuedCall>& queue_;
  const AgentLink& link_;
};

}  // namespace

int RunWorker(const ActorRegistry& registry) { return ServeActors(registry.types_); }

int ServeActors(const std::map<std::string, internal::ActorType>& types) {
  AgentLink* const opened = AgentLink::OpenAs(AgentLink::Part::kWorker);
  if (opened == nullptr) return 2;
  AgentLink& link = *opened;

  Mailbox<QueuedCall> queue;
  const wire::Assignment& assignment = link.assignment();
  WorkerService service(queue, link);
  link.OnReset([&queue] { queue.Push({.reset = true}); });
  RpcServerOptions options = {.address = {.host = assignment.host()},
                              .max_connections = kMaxWorkerConnections};
  if (!assignment.certificate().empty())
    options.identity = {assignment.certificate(), assignment.private_key()};
  const absl::StatusOr<RpcServer> rpc = StartRpcServer(options, service);
  if (!rpc.ok()) {
    link.ReportFault(rpc.status());
    return 1;
  }
  RH_LOG(kInfo, "listens on ", rpc->address.ToString(), options.identity ? " with TLS" : "");
  wire::Report report;
  report.set_listening(rpc->address.ToString());
  link.Send(report);

  const auto deferred = std::make_shared<DeferredCalls>([&queue] { queue.Push({}); });
  ActorHost host(types, link, deferred);
  while (true) {
    for (QueuedCall& entry : NextCalls(queue, *deferred)) {
      // Moving the entry frees its payload as soon as the call has run.
      const QueuedCall queued = std::move(entry);
      if (queued.reset) {
        host.Reset();
      } else if (queued.caller == nullptr) {
        host.SendDeferredReplies();
      } else if (queued.call.header.has_cancel()) {
        deferred->Cancel(queued.caller.get(), queued.call.header.id());
      } else if (queued.call.header.attempt() == link.attempt()) {
        host.Run(queued.call, queued.caller);
      }
    }
  }
}

}  // namespace rankherd
