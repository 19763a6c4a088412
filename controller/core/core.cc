#include "controller/core/core.h"

#include <algorithm>
#include <set>
#include <utility>

#include "common/status.h"
#include "common/text.h"
#include "controller/core/history.h"
#include "controller/core/records.h"
#include "controller/core/transition.h"
#include "controller/diagnosis/faults.h"

namespace rankherd {
namespace {

constexpr absl::Duration kHeartbeatCheckPeriod = absl::Milliseconds(100);
constexpr int kMaxGangSlots = 1 << 20;
constexpr size_t kMaxJobNameBytes = 1000;

void AddFault(Transition& transition, JobRecord& job, Fault fault) {
  if (job.recovery.stage != Recovery::Stage::kNone) return;
  job.faults.push_back(std::move(fault));
  job.review_due = transition.now();
}

void EndResumable(Transition& transition, JobRecord& job) {
  job.resumable = true;
  transition.EndJob(job, JobState::kCancelled);
}

void WindDown(Transition& transition, JobRecord& job) {
  if (std::exchange(job.winding_down, true)) return;
  job.winding_down_since = transition.now();
  transition.Changed(job);
  // A job that is still starting has nothing to save and may be in a long download, so it ends at
  // once. The step count is checked too, because some drivers never report a phase.
  const bool is_starting = job.phase.name() == kFirstPhase && job.finished_steps == 0;
  if (job.state == JobState::kPending || is_starting) return EndResumable(transition, job);
  transition.AskDriverToWindDown(job);
  AddNote(job, "asked to save and stop");
}

void HandleReport(Transition& transition, JobRecord& job, ProcessRecord& process,
                  const wire::Report& report) {
  // Until a process has been reset, its reports belong to the previous attempt, and are ignored.
  const bool is_stale = job.recovery.stage == Recovery::Stage::kClearing || process.dismissed;
  if (is_stale && !report.has_reset_for() && !report.has_wind_down()) return;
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
      job.phase_since = transition.now();
      break;
    case wire::Report::kNote:
      AddNote(job, report.note());
      if (report.note().has_step()) ReleaseVacated(transition, job);
      if (job.finished_steps > job.recovery.furthest_step) {
        job.recovery.furthest_step = job.finished_steps;
        job.recovery.restarts.clear();
      }
      break;
    case wire::Report::kWaitingFor:
      job.driver_waits_for = report.waiting_for();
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
    case wire::Report::kWindDown:
      WindDown(transition, job);
      break;
    case wire::Report::kResumable:
      process.concluded = true;
      EndResumable(transition, job);
      break;
    case wire::Report::kResetFor:
      if (report.reset_for() == job.recovery.attempt) process.resetting = process.concluded = false;
      break;
    case wire::Report::kRecovered:
      HandleRecovered(transition, job, report.recovered());
      break;
    case wire::Report::kCheckpointed:
      job.recovery.restarts.clear();
      break;
    case wire::Report::kStack:
    case wire::Report::KIND_NOT_SET:
      break;
  }
}

// Returns a process and its job. Both are null if the process is gone or is not on `node`.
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

// Stores the findings that came with a process's exit, replacing any from while it was alive.
void KeepLastFindings(JobRecord& job, ProcessId id, const wire::ProcessFindings& findings) {
  job.findings.erase(id);
  const auto has_exited = [&](const auto& entry) { return job.processes.at(entry.first).exited; };
  if (std::cmp_less(std::ranges::count_if(job.findings, has_exited), kMaxWitnesses))
    job.findings[id] = findings;
}

void HandleProcessEvent(Transition& transition, const std::string& node,
                        const wire::ProcessEvent& event) {
  const auto [job, process] = LiveProcess(transition.state, node, event.process());
  if (job == nullptr) return;
  // A large job sends very many requests for its groups, and those change nothing but the groups.
  const wire::Request& request = event.report().request();
  if (!request.has_join_group() && !request.has_contribution()) {
    transition.Changed(*job);
    transition.Changed(*job, *process);
  }
  if (event.has_started_pid()) {
    process->pid = event.started_pid();
    if (const auto agent = job->agents.find(node); agent != job->agents.end()) {
      if (std::exchange(agent->second, event.agent_address()) != event.agent_address())
        transition.ChangedLayout(*job);
    }
  } else if (event.has_reaped()) {
    transition.MarkGone(*job, *process);
  } else if (event.has_exit()) {
    process->exited = true;
    if (job->ended()) return;
    UpdateVitals(transition.state, node, event.exit().findings().vitals());
    KeepLastFindings(*job, process->id, event.exit().findings());
    if (!process->concluded) AddFault(transition, *job, ExitFault(*process, event.exit()));
  } else if (!job->ended()) {
    HandleReport(transition, *job, *process, event.report());
  } else if (job->rescuing()) {
    HandleRescueReport(transition, *job, *process, event.report());
  }
}

void HandleHeartbeat(Transition& transition, NodeRecord& node, const wire::Heartbeat& heartbeat) {
  const std::string& name = node.offer.name();
  for (wire::AgentCommand& again : node.link.Confirm(heartbeat.receipt()))
    transition.Transmit(name, std::move(again));
  wire::AgentCommand reply;
  *reply.mutable_receipt() = node.link.Receipt();
  // Vitals are ignored while earlier messages are missing. Otherwise the diagnosis could see a
  // symptom before the event that explains it, such as an exception.
  if (!reply.receipt().missing()) {
    for (const wire::Vitals& vitals : heartbeat.processes())
      UpdateVitals(transition.state, name, vitals);
    node.returning = false;
  }
  if (heartbeat.has_load()) node.load = heartbeat.load();
  if (heartbeat.wants_reply() || heartbeat.receipt().unconfirmed() || reply.receipt().unconfirmed())
    transition.Transmit(name, std::move(reply));
}

void HandleSlotNews(ClusterState& state, NodeRecord& node, const wire::SlotNews& news) {
  if (news.set_aside().empty()) {
    node.offer.mutable_set_aside()->erase(news.slot());
  } else {
    (*node.offer.mutable_set_aside())[news.slot()] = news.set_aside();
  }
  state.reschedule = true;
}

// Returns the agent's node, or null if the node is lost or has a different incarnation.
NodeRecord* NodeOf(ClusterState& state, const AgentId& agent) {
  const auto node = state.nodes.find(agent.node);
  const bool current = node != state.nodes.end() && !node->second.lost &&
                       node->second.incarnation() == agent.incarnation;
  return current ? &node->second : nullptr;
}

void Handle(Transition& transition, const FromAgent& event) {
  const auto& [agent, message] = event;
  NodeRecord* node = NodeOf(transition.state, agent);
  if (node == nullptr) return;
  node->last_heard = transition.now();
  node->last_heard_by_wall = transition.wall;
  if (!node->link.Accept(message.number())) return;
  if (message.number() != 0) transition.Changed(*node);
  if (message.has_heartbeat()) {
    HandleHeartbeat(transition, *node, message.heartbeat());
  } else if (message.has_event()) {
    HandleProcessEvent(transition, agent.node, message.event());
  } else if (message.has_slot()) {
    HandleSlotNews(transition.state, *node, message.slot());
  } else if (message.has_inspection()) {
    HandleInspection(transition, agent.node, message.inspection());
  } else if (message.has_findings()) {
    for (const wire::ProcessFindings& found : message.findings().processes()) {
      UpdateVitals(transition.state, agent.node, found.vitals());
    }
    for (auto& [number, job] : transition.state.jobs) {
      if (job.inquest && job.inquest->id == message.findings().id())
        HandleFindings(job, agent.node, message.findings());
      HandleStacks(job, message.findings());
    }
  }
}

void Handle(Transition& transition, const NodeJoined& event) {
  HandleJoin(transition, event.offer);
}

void Handle(Transition& transition, const AgentDisconnected& event) {
  NodeRecord* node = NodeOf(transition.state, event.agent);
  if (node == nullptr) return;
  node->disconnected = node->silent = true;
  transition.commands.log.push_back(
      {LogLevel::kWarning, absl::StrCat("node ", event.agent.node, " has disconnected")});
}

void Handle(Transition& transition, const AgentLeft& event) {
  if (NodeOf(transition.state, event.agent) != nullptr) LoseNode(transition, event.agent.node);
}

void Handle(Transition& transition, const NodeDrained& event) {
  NodeRecord& node = transition.state.nodes.at(event.node);
  node.drained = !event.undo;
  node.evacuated = node.drained && event.move;
  transition.Changed(node);
  transition.state.reschedule = true;
  transition.commands.log.push_back(
      {LogLevel::kInfo,
       absl::StrCat("node ", event.node, event.undo ? " takes jobs again" : " is drained")});
}

void Handle(Transition& transition, const JobSubmitted& event) {
  transition.state.reschedule = true;
  for (auto& [number, job] : transition.state.jobs) {
    if (job.id != event.id) continue;
    if (job.lacks_secrets())
      job.secrets.insert(event.submission.secrets().begin(), event.submission.secrets().end());
    return;
  }
  const JobNumber number = ++transition.state.last_id;
  JobRecord& job = transition.state.jobs[number];
  job.number = number;
  job.id = event.id;
  job.submission = event.submission;
  for (auto& [name, value] : *job.submission.mutable_secrets())
    job.secrets[name] = std::exchange(value, "");
  job.timeouts = TimeoutsOf(event.submission);
  job.submitted_by_wall = transition.wall;
  transition.state.unsaved.AddWhole(job);
  transition.state.unsaved.submissions.insert(number);
}

void Handle(Transition& transition, const ErrorRecorded& event) {
  const auto job = transition.state.jobs.find(event.job);
  if (job == transition.state.jobs.end()) return;
  job->second.error_recorded = true;
  transition.Changed(job->second);
  if (event.outcome.ok()) return;
  wire::Note note;
  note.set_text(absl::StrCat("warning: the controller ", ValidUtf8(event.outcome.message()),
                             "; only `rankherd explain ", job->second.id, "` has the error"));
  AddNote(job->second, note);
  transition.commands.log.push_back({LogLevel::kWarning, note.text()});
}

void Handle(Transition& transition, const Restarted& event) {
  for (auto& [name, node] : transition.state.nodes) {
    node.returning = node.silent = !node.lost;
    node.last_heard = transition.now() + event.grace;
    node.last_heard_by_wall = transition.wall;
  }
  for (auto& [number, job] : transition.state.jobs) {
    job.secrets_due = transition.now() + event.grace + 2 * job.timeouts.node;
    job.winding_down_since = job.rescue.since = transition.now();
    if (job.error && !job.error_recorded) transition.RecordError(job, *job.error);
  }
  transition.state.reschedule = true;
}

void Handle(Transition& transition, const JobCancelled& event) {
  JobRecord& job = transition.state.jobs.at(event.job);
  if (event.save && job.submission.winds_down() && !job.ended()) return WindDown(transition, job);
  if (event.save && job.rescuing()) return;
  if (job.kept() && BeginRescue(transition, job, {})) return;
  transition.EndJob(job, JobState::kCancelled);
  transition.StopProcesses(job);
}

void WriteOffIfOverdue(Transition& transition, JobRecord& job) {
  if (!job.stopped_at || transition.now() < *job.stopped_at + kWriteOffAfter) return;
  transition.commands.log.push_back(
      {LogLevel::kWarning,
       absl::StrCat("job ", job.id, " has ", job.awaited_processes,
                    " of its processes left, which do not end; their slots are set aside")});
  for (auto& [id, process] : job.processes) transition.WriteOff(job, process);
}

void Handle(Transition& transition, const Tick& /*event*/) {
  if (transition.now() >= transition.state.heartbeat_check_due) {
    transition.state.heartbeat_check_due = transition.now() + kHeartbeatCheckPeriod;
    CheckHeartbeats(transition);
  }
  for (auto& [number, job] : transition.state.jobs) {
    if (job.settled()) continue;
    if (job.state == JobState::kRunning)
      (job.recovery.stage == Recovery::Stage::kNone ? Review : ContinueRecovery)(transition, job);
    if (job.state == JobState::kRunning) ForceSlowWindDown(transition, job);
    if (job.rescuing()) ContinueRescue(transition, job);
    if (job.state == JobState::kPending) FailIfUnschedulable(transition, job);
    FailIfSecretsAreLost(transition, job);
    WriteOffIfOverdue(transition, job);
  }
}

// Drops the oldest finished jobs that exceed the limits. The newest finished job is always kept,
// however many processes it had.
void ForgetOldJobs(ClusterState& state) {
  int jobs = 0;
  size_t processes = 0;
  for (auto entry = state.jobs.end(); entry != state.jobs.begin();) {
    const JobRecord& job = (--entry)->second;
    if (!job.settled() || job.live_processes > 0) continue;
    processes += job.processes.size();
    ++jobs;
    if (jobs == 1 || (jobs <= kMaxSettledJobs && processes <= kMaxSettledProcesses)) continue;
    state.unsaved.AddWhole(job);
    state.unsaved.submissions.insert(job.number);
    entry = state.jobs.erase(entry);
  }
}

}  // namespace

absl::Status CheckSubmission(const ClusterState& state, const wire::Submission& submission) {
  if (submission.name().empty() || submission.name().size() > kMaxJobNameBytes ||
      submission.driver().empty()) {
    return Invalid("a job needs a driver, and a name of 1 to ", kMaxJobNameBytes, " bytes");
  }
  std::set<std::string> gangs;
  for (const auto& reservation : submission.reservations()) {
    if (reservation.slots() < 1 || reservation.slots() > kMaxGangSlots ||
        !gangs.insert(reservation.gang()).second) {
      return Invalid("gang '", reservation.gang(), "' must reserve 1 to ", kMaxGangSlots,
                     " slots, once");
    }
    if (reservation.slots() % std::max(reservation.together(), 1) != 0) {
      return Invalid("gang '", reservation.gang(), "' has ", reservation.slots(),
                     " ranks, which make no whole groups of ", reservation.together());
    }
  }
  int open = 1;
  size_t bytes = submission.ByteSizeLong();
  for (const auto& [number, job] : state.jobs) {
    if (job.ended() && !job.rescuing()) continue;
    if (!submission.real_folder().empty() &&
        job.submission.real_folder() == submission.real_folder()) {
      return Invalid(submission.run_folder(), " is in use by job ", job.id,
                     "; cancel that, or pass another --out");
    }
    ++open;
    bytes += job.submission.ByteSizeLong();
  }
  if (open <= kMaxOpenJobs && bytes <= kMaxOpenJobBytes) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      "the queue is full: it holds ", kMaxOpenJobs, " jobs, with ", kMaxOpenJobBytes >> 20,
      " MiB of files in all; wait for some to end, or cancel them"));
}

Commands Apply(ClusterState& state, const Event& event, absl::Time now) {
  state.clock.Advance(now);
  Transition transition = {.state = state, .wall = now};
  std::visit([&](const auto& specific) { Handle(transition, specific); }, event);
  for (const JobNumber number : transition.settled) ReleaseSlots(transition, state.jobs.at(number));
  if (!transition.settled.empty()) ForgetOldJobs(state);
  // Messages from agents arrive in bursts, so scheduling for them is left to the next tick, which
  // handles the whole burst at once.
  if (state.reschedule && !std::holds_alternative<NodeJoined>(event) &&
      !std::holds_alternative<FromAgent>(event)) {
    state.reschedule = false;
    StartPendingJobs(transition);
    OfferMoves(transition);
    ReplicateSecrets(transition);
  }
  return std::move(transition.commands);
}

}  // namespace rankherd
