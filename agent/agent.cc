#include "agent/agent.h"

#include <fcntl.h>

#include <map>
#include <thread>

#include "agent/gpus.h"
#include "agent/node.h"
#include "agent/supervised_process.h"
#include "common/log.h"
#include "common/process.h"
#include "common/rpc.h"
#include "common/status.h"
#include "common/text.h"
#include "common/token.h"

namespace rankherd {
namespace {

constexpr int64_t kLogChunkBytes = 256 << 10;

// One connection to the controller, and the processes that were launched over it.
class AgentSession {
 public:
  AgentSession(const Node& node, const std::string& controller)
      : node_(node), controller_(controller) {}

  // Returns why the connection ended. No process outlives this object.
  absl::Status Run(wire::Controller::Stub& stub, const std::stop_token& stop) {
    grpc::ClientContext context;
    PresentToken(context, node_.token);
    context.set_wait_for_ready(true);
    const std::stop_callback cancel(stop, [&] { context.TryCancel(); });
    const auto stream = stub.Attach(&context);

    Offer();
    std::jthread writer(
        [&] { uplink_.Drain([&](const wire::AgentMessage& message) { stream->Write(message); }); });
    for (wire::AgentCommand command; stream->Read(&command);) Execute(command);
    for (const auto& [id, process] : processes_) process->Kill();
    uplink_.Close();
    writer.join();
    return FromGrpc(stream->Finish());
  }

 private:
  void Offer() {
    wire::AgentMessage message;
    wire::NodeOffer& offer = *message.mutable_offer();
    offer.set_protocol(kProtocolVersion);
    offer.set_name(node_.name);
    offer.set_slots(node_.slots);
    offer.set_device(node_.gpus > 0 ? "cuda" : "cpu");
    uplink_.Push(std::move(message));
  }

  void Execute(const wire::AgentCommand& command) {
    if (command.has_welcome()) {
      Log("joined the controller at ", controller_);
    } else if (command.has_launch()) {
      Launch(command.launch());
    } else if (command.has_read_log()) {
      ReadLog(command.read_log());
    } else if (command.has_kill()) {
      if (auto* process = Find(command.kill())) process->Kill();
    } else if (auto* process = Find(command.deliver().process())) {
      process->Deliver(command.deliver().response());
    }
  }

  SupervisedProcess* Find(int64_t id) {
    const auto found = processes_.find(id);
    return found == processes_.end() ? nullptr : found->second.get();
  }

  void Launch(const wire::Launch& launch) {
    std::erase_if(processes_, [](const auto& entry) { return entry.second->finished(); });
    auto process = SupervisedProcess::Start(node_, launch, uplink_);
    if (process.ok()) {
      const wire::Assignment& assignment = launch.assignment();
      Log("started ", assignment.gang(), "/", assignment.rank(), " of job ", assignment.job());
      processes_[launch.process()] = *std::move(process);
      return;
    }
    Log(process.status().message());
    wire::AgentMessage message;
    message.mutable_event()->set_process(launch.process());
    message.mutable_event()->mutable_exit()->set_launch_failure(
        ValidUtf8(process.status().message()));
    uplink_.Push(std::move(message));
  }

  void ReadLog(const wire::AgentCommand::ReadLog& read) {
    wire::AgentMessage message;
    message.mutable_log()->set_id(read.id());
    // A process that never started has no log, which reads as an empty one.
    const auto file = File::Open(LogPath(node_, read.job(), read.gang(), read.rank()), O_RDONLY);
    if (file.ok()) {
      message.mutable_log()->set_data(file->ReadAt(read.offset(), kLogChunkBytes).value_or(""));
    }
    uplink_.Push(std::move(message));
  }

  const Node& node_;
  const std::string& controller_;
  Uplink uplink_;
  std::map<int64_t, std::unique_ptr<SupervisedProcess>> processes_;
};

absl::StatusOr<Node> SurveyNode(const AgentOptions& options) {
  Node node;
  node.name = options.name;
  node.host = options.host;
  node.gpus = options.cpu_only ? 0 : CountGpus();
  node.slots = options.slots.value_or(std::max(node.gpus, 1));
  node.cores = CountCores();
  node.logs = fs::absolute(options.logs);
  if (node.gpus > 0 && node.slots > node.gpus && !options.share_gpus) {
    return Invalid("this node has ", Count(node.gpus, "GPU"), " for ", node.slots,
                   " slots; use fewer (for `run`, a lower dp or `placement: colocated`), or pass "
                   "--share-gpus");
  }
  RH_ASSIGN(node.token, LoadToken());
  RH_TRY(MakeFolders(node.logs));
  return node;
}

absl::Status ServeController(const Node& node, const std::string& controller,
                             const std::stop_token& stop) {
  const auto stub = wire::Controller::NewStub(OpenChannel(controller));
  while (true) {
    Log("waiting for the controller at ", controller);
    const absl::Status ended = AgentSession(node, controller).Run(*stub, stop);
    if (stop.stop_requested()) return absl::OkStatus();
    if (absl::IsInvalidArgument(ended) || absl::IsUnauthenticated(ended)) {
      return Prefixed("the controller refused this agent", ended);
    }
    Log("lost the controller, and stopped its processes: ", ended.message());
    absl::SleepFor(absl::Milliseconds(200));
  }
}

}  // namespace

absl::Status RunAgent(const AgentOptions& options) {
  RH_ASSIGN(const Node node, SurveyNode(options));
  Log("node ", node.name, " offers ", Count(node.slots, node.gpus > 0 ? "cuda slot" : "cpu slot"),
      "; logs go to ", node.logs.string());
  absl::Status result;
  {
    const std::jthread connection([&](const std::stop_token& stop) {
      result = ServeController(node, options.controller.ToString(), stop);
      kill(getpid(), SIGTERM);  // Ends the wait below.
    });
    AwaitStopSignal();
  }
  return result;
}

}  // namespace rankherd
