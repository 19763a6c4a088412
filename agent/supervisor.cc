#include "agent/supervisor.h"

#include <algorithm>

#include "agent/reachability.h"
#include "common/log.h"
#include "common/rpc/agent_client.h"
#include "common/status.h"
#include "common/text.h"

namespace rankherd {
namespace {

constexpr absl::Duration kStackTimeout = absl::Milliseconds(800);

}  // namespace

Supervisor::Supervisor(const NodeResources& resources, Uplink& uplink)
    : resources_(resources),
      uplink_(uplink),
      inspector_(resources.node),
      server_(resources.node, snapshots_, gathers_),
      latest_host_(resources.node.host) {}

Supervisor::~Supervisor() {
  stop_.request_stop();
  for (const auto& [id, process] : Processes()) process->Kill();
}

void Supervisor::Execute(const wire::AgentCommand& command) {
  if (command.has_launch()) {
    Launch(command.launch());
  } else if (command.has_stop()) {
    if (const auto process = Find(command.stop())) process->Stop();
  } else if (command.has_wind_down()) {
    if (const auto process = Find(command.wind_down())) process->WindDown();
  } else if (command.has_reset()) {
    if (const auto process = Find(command.reset().process()))
      process->Reset(command.reset().attempt());
  } else if (command.has_move()) {
    if (const auto process = Find(command.move().driver()))
      process->OfferMove(command.move().offer());
  } else if (command.has_forget_job()) {
    snapshots_.Forget(command.forget_job());
    gathers_.Forget(command.forget_job());
  } else if (command.deliver().has_source()) {
    InBackground([this, command] { FetchAndDeliver(command.deliver()); });
  } else if (command.has_deliver()) {
    Deliver(command.deliver());
  } else if (command.has_examine()) {
    InBackground([this, command, host = latest_host_] { Examine(command.examine(), host); });
  } else if (command.has_inspect()) {
    InBackground([this, command] { Inspect(command.inspect()); });
  } else if (command.has_read_log()) {
    InBackground([this, command] { ReadLog(command.read_log()); });
  }
}

void Supervisor::AddVitals(wire::Heartbeat& heartbeat) {
  for (const auto& [id, process] : Processes()) *heartbeat.add_processes() = process->ReadVitals();
}

void Supervisor::RunPeriodicTasks() {
  for (const auto& [id, process] : Processes()) process->RenewLease();
  SendSlotNews();
  inspector_.CloseOldListeners();
}

void Supervisor::AddSetAside(wire::NodeOffer& offer) {
  resources_.slots.ReportChanges(set_aside_, [&](const wire::SlotNews& news) {
    (*offer.mutable_set_aside())[news.slot()] = news.set_aside();
  });
}

void Supervisor::SendSlotNews() {
  resources_.slots.ReportChanges(set_aside_, [&](const wire::SlotNews& news) {
    wire::AgentMessage message;
    *message.mutable_slot() = news;
    uplink_.Send(std::move(message));
  });
}

Supervisor::ProcessMap Supervisor::Processes() {
  const absl::MutexLock lock(mutex_);
  std::erase_if(processes_, [](const auto& entry) { return entry.second->finished(); });
  return processes_;
}

std::shared_ptr<SupervisedProcess> Supervisor::Find(int64_t id) {
  const absl::MutexLock lock(mutex_);
  const auto found = processes_.find(id);
  return found == processes_.end() ? nullptr : found->second;
}

void Supervisor::InBackground(std::function<void()> task) {
  std::erase_if(background_, [](const std::future<void>& earlier) {
    return earlier.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  });
  background_.push_back(std::async(std::launch::async, std::move(task)));
}

void Supervisor::Launch(const wire::Launch& launch) {
  const wire::Assignment& assignment = launch.assignment();
  latest_host_ = HostFor(resources_.node, launch.peer_host());
  resources_.slots.Occupy(launch.slot());
  // `vacate` runs before the reaping is reported. So the controller learns that a slot is set aside
  // before it could consider the slot free.
  const auto vacate = [this, slot = launch.slot()] {
    resources_.slots.Vacate(slot);
    SendSlotNews();
  };
  auto process = Start(launch, vacate);
  if (process.ok()) {
    RH_LOG(kInfo, "started ", assignment.gang(), "/", assignment.rank(), " of job ",
           assignment.job());
    if (std::exchange(latest_job_, assignment.job()) != assignment.job())
      InBackground([this] { resources_.logs.Prune(); });
    const absl::MutexLock lock(mutex_);
    processes_[launch.process()] = *std::move(process);
    return;
  }
  RH_LOG(kError, process.status().message());
  wire::AgentMessage message;
  message.mutable_event()->set_process(launch.process());
  message.mutable_event()->mutable_exit()->set_launch_failure(
      ValidUtf8(process.status().message()));
  uplink_.Send(message);
  message.mutable_event()->set_reaped(true);
  InBackground([this, vacate, message] {
    vacate();
    uplink_.Send(message);
  });
}

absl::StatusOr<std::unique_ptr<SupervisedProcess>> Supervisor::Start(
    wire::Launch launch, std::function<void()> after_reaping) {
  RH_ASSIGN(*launch.mutable_assignment()->mutable_agent_address(), server_.ListenOn(latest_host_));
  snapshots_.Admit(launch.assignment().job());
  return SupervisedProcess::Start(resources_.node, latest_host_, launch, resources_.logs, uplink_,
                                  resources_.roster, std::move(after_reaping));
}

void Supervisor::FetchAndDeliver(wire::AgentCommand::Deliver delivery) {
  absl::StatusOr<wire::Gathered> gathered =
      AgentClient(delivery.source(), resources_.node.token,
                  absl::Milliseconds(delivery.patience_ms()), stop_.get_token())
          .FetchGathered(delivery.shared_as());
  if (gathered.ok()) {
    *delivery.mutable_response()->mutable_gathered() = *std::move(gathered);
  } else {
    *delivery.mutable_response()->mutable_outcome() = ToOutcome(gathered.status());
    delivery.clear_shared_as();
  }
  Deliver(delivery);
}

void Supervisor::Deliver(const wire::AgentCommand::Deliver& delivery) {
  if (delivery.has_shared_as()) gathers_.Add(delivery.shared_as(), delivery.response().gathered());
  wire::Response response = delivery.response();
  for (const auto& [id, request] : delivery.requests()) {
    response.set_id(request);
    if (const auto process = Find(id)) process->Deliver(response);
  }
}

void Supervisor::Examine(const wire::Examine& request, const std::string& host) {
  wire::AgentMessage message;
  wire::Findings& findings = *message.mutable_findings();
  findings.set_id(request.id());
  std::vector<std::shared_ptr<SupervisedProcess>> asked;
  for (const int64_t id : request.witnesses()) {
    if (auto process = request.stacks() ? Find(id) : nullptr)
      asked.emplace_back(std::move(process))->AskForStack();
  }
  const absl::Time deadline = absl::Now() + kStackTimeout;
  if (!request.peers().empty()) {
    for (auto& peer : FindUnreachable(request.peers()))
      *findings.add_unreachable() = std::move(peer);
    for (const std::string& adapter : DescribeAdapters(host))
      findings.add_adapters(ValidUtf8(adapter));
  }
  for (const auto& process : asked) process->AwaitStack(deadline);

  // Vitals are read last, after the slow probes, so that the controller gets the freshest values.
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

void Supervisor::Inspect(const wire::Inspect& request) {
  wire::AgentMessage message;
  *message.mutable_inspection() = inspector_.Answer(request);
  uplink_.Send(std::move(message));
}

void Supervisor::ReadLog(const wire::AgentCommand::ReadLog& request) {
  wire::AgentMessage message;
  message.mutable_log()->set_id(request.id());
  *message.mutable_log()->mutable_chunk() = resources_.logs.Read(request);
  uplink_.SendOnce(std::move(message));
}

}  // namespace rankherd
