#include "controller/core.h"

#include <algorithm>
#include <set>

#include "common/status.h"
#include "common/text.h"
#include "controller/diagnosis/faults.h"
#include "controller/transition.h"
#include "google/protobuf/util/time_util.h"

namespace rankherd {
namespace {

constexpr int kMaxNodeSlots = 1024;
constexpr absl::Duration kRollCallPeriod = absl::Milliseconds(100);
// Heartbeats could not keep a shorter one.
constexpr absl::Duration kShortestTimeout = absl::Seconds(1);
// An agent that has been silent this long gives way to a new one of its name, as after a reboot.
constexpr absl::Duration kReplaceAfter = absl::Seconds(2);
// For a process that even SIGKILL does not end, as in a hung driver or file system.
constexpr absl::Duration kWriteOffAfter = absl::Seconds(30);

Timeouts TimeoutsOf(const v1::JobSpec::Timeouts& given) {
  Timeouts timeouts;
  for (const auto& [timeout, value] :
       {std::pair(&timeouts.progress, &given.progress()),
        std::pair(&timeouts.frozen, &given.frozen()), std::pair(&timeouts.node, &given.node()),
        std::pair(&timeouts.io, &given.io()), std::pair(&timeouts.startup, &given.startup())}) {
    const int64_t milliseconds = google::protobuf::util::TimeUtil::DurationToMilliseconds(*value);
    if (milliseconds > 0) *timeout = std::max(absl::Milliseconds(milliseconds), kShortestTimeout);
  }
  return timeouts;
}

void WriteOff(Transition& transition, JobRecord& job, ProcessRecord& process) {
  if (process.gone || std::exchange(process.written_off, true)) return;
  --job.awaited_processes;
  transition.reschedule |= job.settled();
}

void MarkGone(Transition& transition, JobRecord& job, ProcessRecord& process) {
  if (process.gone) return;
  if (!process.written_off) --job.awaited_processes;
  process.gone = true;
  --job.live_processes;
  transition.state.job_of_process.erase(process.id);
  transition.reschedule |= job.settled();
}

// A job that has only reserved slots there is hit too.
void LoseNodeInJob(Transition& transition, JobRecord& job, const std::string& name,
                   bool disconnected) {
  const NodeRecord& node = transition.state.nodes.at(name);
  job.lost_nodes.try_emplace(
      name, NodeLoss{disconnected, transition.now() - node.last_heard, node.last_heard_by_wall});
  if (job.inquest) job.inquest->unanswered.erase(name);
  job.review_due = transition.now();
  for (auto& [id, process] : job.processes) {
    if (process.seat.node == name) WriteOff(transition, job, process);
  }
}

void LoseNode(Transition& transition, const std::string& name) {
  NodeRecord& node = transition.state.nodes.at(name);
  node.connected = false;
  node.link = {};
  transition.commands.disconnect.push_back({name, node.incarnation});
  transition.commands.log.push_back(absl::StrCat("node ", name, " is lost"));
  for (auto& [number, job] : transition.state.jobs) {
    if ((job.ended() && job.live_processes == 0) || !job.nodes.contains(name)) continue;
    LoseNodeInJob(transition, job, name, /*disconnected=*/true);
    for (auto& [id, process] : job.processes) {
      if (process.seat.node == name) MarkGone(transition, job, process);
    }
  }
  transition.reschedule = true;
}

// Each job gives up on a silent node after its own timeout, and the cluster with the last of them.
void CallTheRoll(Transition& transition) {
  for (const auto& [name, node] : transition.state.nodes) {
    const absl::Duration silence = transition.now() - node.last_heard;
    if (!node.connected || silence < kShortestTimeout) continue;
    bool overdue = silence >= Timeouts().node;
    bool awaited = false;
    for (auto& [number, job] : transition.state.jobs) {
      if (job.settled() || !job.nodes.contains(name) || job.lost_nodes.contains(name)) continue;
      if (silence < job.timeouts.node) {
        awaited = true;
      } else {
        LoseNodeInJob(transition, job, name, /*disconnected=*/false);
        overdue = true;
      }
    }
    if (overdue && !awaited) LoseNode(transition, name);
  }
}

void AddFault(Transition& transition, JobRecord& job, Fault fault) {
  job.faults.push_back(std::move(fault));
  job.review_due = transition.now();
}

void HandleReport(Transition& transition, JobRecord& job, ProcessRecord& process,
                  const wire::Report& report) {
  switch (report.kind_case()) {
    case wire::Report::kRequest:
      HandleRequest(transition, job, process.id, report.request());
      break;
    case wire::Report::kListening:
      HandleListening(transition, job, process, report.listening());
      break;
    case wire::Report::kRole:
      if (std::ranges::count(process.roles, report.role()) == 0)
        process.roles.push_back(report.role());
      break;
    case wire::Report::kPhase:
      job.phase = report.phase();
      break;
    case wire::Report::kNote:
      AddNote(job, report.note());
      break;
    case wire::Report::kErrorFile:
      job.error_file = report.error_file();
      break;
    case wire::Report::kFault:
      process.concluded = true;
      AddFault(transition, job, ReportedFault(job, process, report.fault()));
      break;
    case wire::Report::kReturned:
      job.returned_errors[process.id] = ReturnedFault(process, report.returned());
      break;
    case wire::Report::kSucceeded:
      process.concluded = true;
      if (job.faults.empty() && job.lost_nodes.empty())
        transition.EndJob(job, JobState::kSucceeded);
      break;
    case wire::Report::kStack:
    case wire::Report::KIND_NOT_SET:
      break;
  }
}

// Null for a process that is gone, or is not that node's.
std::pair<JobRecord*, ProcessRecord*> LiveProcess(ClusterState& state, const std::string& node,
                                                  ProcessId id) {
  const auto owner = state.job_of_process.find(id);
  if (owner == state.job_of_process.end()) return {};
  JobRecord& job = state.jobs.at(owner->second);
  ProcessRecord& process = job.processes.at(id);
  if (process.seat.node != node) return {};
  return {&job, &process};
}

void UpdateVitals(ClusterState& state, const std::string& node, const wire::Vitals& vitals) {
  ProcessRecord* process = LiveProcess(state, node, vitals.process()).second;
  if (process != nullptr && vitals.serial() > process->vitals.serial()) process->vitals = vitals;
}

void HandleProcessEvent(Transition& transition, const std::string& node,
                        const wire::ProcessEvent& event) {
  const auto [job, process] = LiveProcess(transition.state, node, event.process());
  if (job == nullptr) return;
  if (event.has_started_pid()) {
    process->pid = event.started_pid();
  } else if (event.has_reaped()) {
    MarkGone(transition, *job, *process);
  } else if (event.has_exit()) {
    process->exited = true;
    if (job->ended()) return;
    UpdateVitals(transition.state, node, event.exit().findings().vitals());
    job->findings[process->id] = event.exit().findings();
    if (!process->concluded) AddFault(transition, *job, ExitFault(*process, event.exit()));
  } else if (!job->ended()) {
    HandleReport(transition, *job, *process, event.report());
  }
}

void HandleHeartbeat(Transition& transition, const AgentId& agent,
                     const wire::Heartbeat& heartbeat) {
  Sequencer<wire::AgentCommand>& link = transition.state.nodes.at(agent.node).link;
  for (wire::AgentCommand& again : link.Confirm(heartbeat.receipt())) {
    transition.commands.to_agents.push_back({agent, std::move(again)});
  }
  wire::AgentCommand reply;
  *reply.mutable_receipt() = link.Receipt();
  // Vitals must not run ahead of the events that explain them, such as an exception.
  if (!reply.receipt().missing()) {
    for (const wire::Vitals& vitals : heartbeat.processes())
      UpdateVitals(transition.state, agent.node, vitals);
  }
  if (heartbeat.wants_reply() || heartbeat.receipt().unconfirmed() ||
      reply.receipt().unconfirmed()) {
    transition.commands.to_agents.push_back({agent, std::move(reply)});
  }
}

bool IsCurrent(const ClusterState& state, const AgentId& agent) {
  const auto node = state.nodes.find(agent.node);
  return node != state.nodes.end() && node->second.connected &&
         node->second.incarnation == agent.incarnation;
}

void Handle(Transition& transition, const FromAgent& event) {
  const auto& [agent, message] = event;
  if (!IsCurrent(transition.state, agent)) return;
  NodeRecord& node = transition.state.nodes.at(agent.node);
  node.last_heard = transition.now();
  node.last_heard_by_wall = transition.wall;
  if (!node.link.Accept(message.number())) return;
  if (message.has_heartbeat()) {
    HandleHeartbeat(transition, agent, message.heartbeat());
  } else if (message.has_event()) {
    HandleProcessEvent(transition, agent.node, message.event());
  } else if (message.has_findings()) {
    for (const wire::ProcessFindings& found : message.findings().processes()) {
      UpdateVitals(transition.state, agent.node, found.vitals());
    }
    for (auto& [number, job] : transition.state.jobs) {
      if (job.inquest && job.inquest->id == message.findings().id())
        HandleFindings(job, agent.node, message.findings());
    }
  }
}

void Handle(Transition& transition, const NodeJoined& event) {
  const wire::NodeOffer& offer = event.offer;
  ClusterState& state = transition.state;
  if (state.nodes.contains(offer.name()) && state.nodes.at(offer.name()).connected)
    LoseNode(transition, offer.name());
  state.nodes[offer.name()] = {.incarnation = event.incarnation,
                               .device = offer.device(),
                               .slots = std::vector<JobNumber>(offer.slots()),
                               .last_heard = transition.now(),
                               .last_heard_by_wall = transition.wall};
  transition.commands.log.push_back(absl::StrCat("node ", offer.name(), " joined with ",
                                                 Count(offer.slots(), offer.device() + " slot")));
  transition.reschedule = true;
}

void Handle(Transition& transition, const AgentDisconnected& event) {
  if (IsCurrent(transition.state, event.agent)) LoseNode(transition, event.agent.node);
}

void Handle(Transition& transition, const JobSubmitted& event) {
  const JobNumber number = ++transition.state.last_id;
  JobRecord& job = transition.state.jobs[number];
  job.number = number;
  job.id = event.id;
  job.submission = event.submission;
  job.timeouts = TimeoutsOf(event.submission.timeouts());
  transition.reschedule = true;
}

void Handle(Transition& transition, const JobCancelled& event) {
  JobRecord& job = transition.state.jobs.at(event.job);
  transition.EndJob(job, JobState::kCancelled);
  transition.StopProcesses(job);
}

void Handle(Transition& transition, const Tick& /*event*/) {
  if (transition.now() >= transition.state.roll_call_due) {
    transition.state.roll_call_due = transition.now() + kRollCallPeriod;
    CallTheRoll(transition);
  }
  for (auto& [number, job] : transition.state.jobs) {
    if (job.state == JobState::kRunning) Review(transition, job);
    if (job.settled() || !job.stopped_at || transition.now() < *job.stopped_at + kWriteOffAfter)
      continue;
    transition.commands.log.push_back(
        absl::StrCat("job ", job.id, " has ", job.awaited_processes,
                     " of its processes left, which do not end; their slots stay taken"));
    for (auto& [id, process] : job.processes) WriteOff(transition, job, process);
  }
}

}  // namespace

absl::Status CheckOffer(const ClusterState& state, const wire::NodeOffer& offer) {
  if (!IsPlainName(offer.name())) {
    return Invalid("a node's name has 1 to 100 letters, digits, '.', '_' or '-'");
  }
  if (offer.slots() < 0 || offer.slots() > kMaxNodeSlots) {
    return Invalid("a node offers 0 to ", kMaxNodeSlots, " slots");
  }
  const auto known = state.nodes.find(offer.name());
  if (known != state.nodes.end() && known->second.connected &&
      state.clock.now() - known->second.last_heard < kReplaceAfter) {
    return Invalid("a node named '", offer.name(), "' is already connected; pass another --name");
  }
  return absl::OkStatus();
}

absl::Status CheckSubmission(const wire::Submission& submission) {
  if (submission.name().empty() || submission.driver().empty()) {
    return Invalid("a job needs a name and a driver");
  }
  std::set<std::string> gangs;
  for (const auto& reservation : submission.reservations()) {
    if (reservation.slots() < 1 || !gangs.insert(reservation.gang()).second) {
      return Invalid("gang '", reservation.gang(), "' must reserve at least one slot, once");
    }
  }
  return absl::OkStatus();
}

Commands Apply(ClusterState& state, const Event& event, absl::Time now) {
  state.clock.Advance(now);
  Transition transition = {.state = state, .wall = now};
  std::visit([&](const auto& specific) { Handle(transition, specific); }, event);
  if (transition.reschedule) Reschedule(transition);
  return std::move(transition.commands);
}

}  // namespace rankherd
