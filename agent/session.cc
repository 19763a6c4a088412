#include "agent/session.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <list>
#include <map>
#include <thread>

#include "absl/synchronization/notification.h"
#include "agent/reachability.h"
#include "agent/supervised_process.h"
#include "common/log.h"
#include "common/rpc.h"
#include "common/text.h"

namespace rankherd {
namespace {

constexpr absl::Duration kNodeHeartbeatPeriod = absl::Milliseconds(250);
constexpr absl::Duration kStackPatience = absl::Milliseconds(800);
// Time for TCP to repeat its first packet once.
constexpr absl::Duration kProbePatience = absl::Milliseconds(1500);

class AgentSession {
 public:
  AgentSession(const Node& node, const std::string& controller, LogStore& logs)
      : node_(node), controller_(controller), logs_(logs) {}

  absl::Status Run(const std::stop_token& stop) {
    const auto stub = wire::Controller::NewStub(OpenChannel(controller_));
    grpc::ClientContext context;
    PresentToken(context, node_.token);
    context.set_wait_for_ready(true);
    const std::stop_callback cancel(stop, [&] { context.TryCancel(); });
    const auto stream = stub->Attach(&context);

    Offer();
    {
      absl::Notification ended;
      std::atomic<bool> heard = false;
      const std::jthread writer([&] {
        uplink_.outbox().Drain([&](const wire::AgentMessage& message) { stream->Write(message); });
      });
      const std::jthread heart([&] {
        ObserverClock clock(absl::Now());
        absl::Duration silence;
        while (!ended.WaitForNotificationWithTimeout(kNodeHeartbeatPeriod)) {
          silence += clock.Advance(absl::Now());
          if (heard.exchange(false)) silence = absl::ZeroDuration();
          if (silence > node_.controller_timeout) context.TryCancel();
          SendHeartbeat(/*wants_reply=*/silence > node_.controller_timeout / 10);
        }
      });
      for (wire::AgentCommand command; stream->Read(&command);) {
        heard = true;
        if (uplink_.Accept(command)) Execute(command);
      }
      uplink_.outbox().Close();
      for (const auto& [id, process] : Processes()) process->Kill();
      ended.Notify();
    }
    return FromGrpc(stream->Finish());
  }

 private:
  using ProcessMap = std::map<int64_t, std::shared_ptr<SupervisedProcess>>;

  void Offer() {
    wire::AgentMessage message;
    wire::NodeOffer& offer = *message.mutable_offer();
    offer.set_protocol(kProtocolVersion);
    offer.set_name(node_.name);
    offer.set_slots(node_.slots);
    offer.set_device(node_.gpus > 0 ? "cuda" : "cpu");
    uplink_.SendOnce(std::move(message));
  }

  // Of those that have not been reaped.
  ProcessMap Processes() {
    const absl::MutexLock lock(mutex_);
    std::erase_if(processes_, [](const auto& entry) { return entry.second->finished(); });
    return processes_;
  }

  std::shared_ptr<SupervisedProcess> Find(int64_t id) {
    const absl::MutexLock lock(mutex_);
    const auto found = processes_.find(id);
    return found == processes_.end() ? nullptr : found->second;
  }

  void SendHeartbeat(bool wants_reply) {
    wire::AgentMessage message;
    wire::Heartbeat& heartbeat = *message.mutable_heartbeat();
    heartbeat.set_wants_reply(wants_reply);
    for (const auto& [id, process] : Processes())
      *heartbeat.add_processes() = process->ReadVitals();
    uplink_.SendOnce(std::move(message));
  }

  void Execute(const wire::AgentCommand& command) {
    if (command.has_welcome()) {
      Log("joined the controller at ", controller_);
    } else if (command.has_launch()) {
      Launch(command.launch());
    } else if (command.has_stop()) {
      if (const auto process = Find(command.stop())) process->Stop();
    } else if (command.has_deliver()) {
      if (const auto process = Find(command.deliver().process()))
        process->Deliver(command.deliver().response());
    } else if (command.has_examine()) {
      InBackground([this, command] { Examine(command.examine()); });
    } else if (command.has_read_log()) {
      InBackground([this, command] { ReadLog(command.read_log()); });
    }
  }

  // For what may take a while, and must not hold up a stop.
  void InBackground(std::function<void()> task) {
    std::erase_if(background_, [](const std::future<void>& earlier) {
      return earlier.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
    });
    background_.push_back(std::async(std::launch::async, std::move(task)));
  }

  void Launch(const wire::Launch& launch) {
    auto process = SupervisedProcess::Start(node_, launch, logs_, uplink_);
    if (process.ok()) {
      const wire::Assignment& assignment = launch.assignment();
      Log("started ", assignment.gang(), "/", assignment.rank(), " of job ", assignment.job());
      const absl::MutexLock lock(mutex_);
      processes_[launch.process()] = *std::move(process);
      return;
    }
    Log(process.status().message());
    wire::AgentMessage message;
    message.mutable_event()->set_process(launch.process());
    message.mutable_event()->mutable_exit()->set_launch_failure(
        ValidUtf8(process.status().message()));
    uplink_.Send(message);
    message.mutable_event()->set_reaped(true);
    uplink_.Send(message);
  }

  void Examine(const wire::Examine& request) {
    wire::AgentMessage message;
    wire::Findings& findings = *message.mutable_findings();
    findings.set_id(request.id());
    std::vector<std::shared_ptr<SupervisedProcess>> asked;
    for (const int64_t id : request.witnesses()) {
      if (auto process = request.stacks() ? Find(id) : nullptr)
        asked.emplace_back(std::move(process))->AskForStack();
    }
    const absl::Time deadline = absl::Now() + kStackPatience;
    if (!request.peers().empty()) {
      for (auto& peer : FindUnreachable(request.peers(), kProbePatience))
        *findings.add_unreachable() = std::move(peer);
      for (const std::string& adapter : DescribeAdapters(node_.host))
        findings.add_adapters(ValidUtf8(adapter));
    }
    for (const auto& process : asked) process->AwaitStack(deadline);

    // Last, so that the controller decides on what is true now.
    for (const int64_t id : request.processes()) {
      const auto process = Find(id);
      if (process == nullptr) continue;
      wire::ProcessFindings& found = *findings.add_processes();
      if (std::ranges::count(request.witnesses(), id) == 0) {
        *found.mutable_vitals() = process->ReadVitals();
        continue;
      }
      found = process->Examine();
      if (!request.stacks()) found.clear_stack();
    }
    uplink_.Send(std::move(message));
  }

  void ReadLog(const wire::AgentCommand::ReadLog& request) {
    wire::AgentMessage message;
    message.mutable_log()->set_id(request.id());
    *message.mutable_log()->mutable_chunk() = logs_.Read(request);
    uplink_.SendOnce(std::move(message));
  }

  const Node& node_;
  const std::string& controller_;
  LogStore& logs_;
  Uplink uplink_;
  absl::Mutex mutex_;
  ProcessMap processes_ ABSL_GUARDED_BY(mutex_);
  // For the thread that reads commands.
  std::list<std::future<void>> background_;
};

}  // namespace

absl::Status RunSession(const Node& node, const std::string& controller, LogStore& logs,
                        const std::stop_token& stop) {
  return AgentSession(node, controller, logs).Run(stop);
}

}  // namespace rankherd
