#include "agent/supervisor.h"

#include <algorithm>

#include "agent/reachability.h"
#include "common/log.h"
#include "common/text.h"

namespace rankherd {
namespace {

constexpr absl::Duration kStackPatience = absl::Milliseconds(800);

}  // namespace

Supervisor::Supervisor(const Facilities& facilities, Uplink& uplink)
    : facilities_(facilities),
      uplink_(uplink),
      inspector_(facilities.node),
      latest_host_(facilities.node.host) {}

Supervisor::~Supervisor() {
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

void Supervisor::KeepHouse() {
  for (const auto& [id, process] : Processes()) process->RenewLease();
  SendSlotNews();
  inspector_.CloseOldListeners();
}

void Supervisor::AddSetAside(wire::NodeOffer& offer) {
  facilities_.slots.TellNews(set_aside_, [&](const wire::SlotNews& news) {
    (*offer.mutable_set_aside())[news.slot()] = news.set_aside();
  });
}

void Supervisor::SendSlotNews() {
  facilities_.slots.TellNews(set_aside_, [&](const wire::SlotNews& news) {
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
  latest_host_ = HostFor(facilities_.node, launch.peer_host());
  facilities_.slots.Occupy(launch.slot());
  // The controller must hear of a slot that is set aside before it takes the slot for free.
  const auto vacate = [this, slot = launch.slot()] {
    facilities_.slots.Vacate(slot);
    SendSlotNews();
  };
  auto process = SupervisedProcess::Start(facilities_.node, latest_host_, launch, facilities_.logs,
                                          uplink_, facilities_.roster, vacate);
  if (process.ok()) {
    RH_LOG(kInfo, "started ", assignment.gang(), "/", assignment.rank(), " of job ",
           assignment.job());
    if (std::exchange(latest_job_, assignment.job()) != assignment.job())
      InBackground([this] { facilities_.logs.Prune(); });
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

void Supervisor::Deliver(const wire::AgentCommand::Deliver& delivery) {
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
  const absl::Time deadline = absl::Now() + kStackPatience;
  if (!request.peers().empty()) {
    for (auto& peer : FindUnreachable(request.peers()))
      *findings.add_unreachable() = std::move(peer);
    for (const std::string& adapter : DescribeAdapters(host))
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

void Supervisor::Inspect(const wire::Inspect& request) {
  wire::AgentMessage message;
  *message.mutable_inspection() = inspector_.Answer(request);
  uplink_.Send(std::move(message));
}

void Supervisor::ReadLog(const wire::AgentCommand::ReadLog& request) {
  wire::AgentMessage message;
  message.mutable_log()->set_id(request.id());
  *message.mutable_log()->mutable_chunk() = facilities_.logs.Read(request);
  uplink_.SendOnce(std::move(message));
}

}  // namespace rankherd
