#include "controller/core/transition.h"

#include <algorithm>
#include <utility>

#include "common/status.h"
#include "common/timestamps.h"
#include "controller/core/views.h"

namespace rankherd {

namespace {

// If node `own` has a loopback address, returns the address of a node of the job that does not.
// Returns an empty string if `own` is not on loopback, or if all of the job's nodes are.
std::string PeerHost(const ClusterState& state, const JobRecord& job, const std::string& own) {
  const auto is_loopback = [&](const std::string& node) {
    return IsLocalOnly(state.nodes.at(node).offer.host());
  };
  if (!is_loopback(own)) return "";
  const auto peer = std::ranges::find_if_not(job.nodes, is_loopback);
  return peer == job.nodes.end() ? "" : state.nodes.at(*peer).offer.host();
}

}  // namespace

void Transition::Command(const std::string& node, wire::AgentCommand command) {
  NodeRecord& record = state.nodes.at(node);
  if (record.lost) return;
  Changed(record);
  Transmit(node, record.link.Send(std::move(command)));
}

void Transition::Transmit(const std::string& node, wire::AgentCommand command) {
  // The environment, secrets and argument are added to a launch command only as it is sent. They
  // are large or secret, and the copy in the retransmission queue is written to the database.
  if (const auto owner = state.job_of_process.find(command.launch().process());
      owner != state.job_of_process.end()) {
    const JobRecord& job = state.jobs.at(owner->second);
    // The launch cannot be sent without its secrets. The agent will notice the gap in the sequence
    // numbers, and the launch will be sent again.
    if (job.lacks_secrets()) return;
    wire::Launch& launch = *command.mutable_launch();
    *launch.mutable_env() = job.submission.env();
    launch.mutable_env()->insert(job.secrets.begin(), job.secrets.end());
    for (const auto& [name, value] : job.secrets) launch.add_secret_names(name);
    if (launch.process() == job.driver)
      launch.mutable_assignment()->set_argument(job.submission.argument());
    if (launch.process() == job.rescue.rescuer)
      launch.mutable_assignment()->set_argument(job.submission.run_folder());
  }
  commands.to_agents.push_back({{node, state.nodes.at(node).incarnation()}, std::move(command)});
}

ProcessId Transition::Launch(JobRecord& job, const std::string& gang, int rank, int gang_size,
                             const std::string& program, const Seat& seat) {
  const ProcessId id = ++state.last_id;
  if (gang == kDriverRole) (job.ended() ? job.rescue.rescuer : job.driver) = id;
  ProcessRecord& process = job.processes[id] = {.id = id, .gang = gang, .rank = rank, .seat = seat};
  Changed(job, process);
  // Nothing is started on a node that the job has lost. The job is about to get an error, and must
  // not use the slots that it had there.
  process.gone = job.lost_nodes.contains(seat.node);
  if (process.gone) return id;
  ++job.live_processes;
  ++job.awaited_processes;
  state.job_of_process[id] = job.number;
  if (job.agents.try_emplace(seat.node).second) ChangedLayout(job);

  wire::AgentCommand command;
  wire::Launch& launch = *command.mutable_launch();
  launch.set_process(id);
  launch.set_program(program);
  launch.set_slot(seat.slot);
  launch.set_use_gpu(job.placement.on_gpus && seat.slot >= 0);
  launch.set_peer_host(PeerHost(state, job, seat.node));
  wire::Assignment& assignment = *launch.mutable_assignment();
  assignment.set_job(job.id);
  assignment.set_gang(gang);
  assignment.set_rank(rank);
  assignment.set_gang_size(gang_size);
  assignment.set_debuggable(job.submission.keep_alive());
  assignment.set_winds_down(job.submission.winds_down());
  assignment.set_attempt(job.recovery.attempt);
  assignment.set_elapsed_ms(absl::ToInt64Milliseconds(wall - job.started_by_wall.value_or(wall)));
  assignment.set_finished_steps(job.finished_steps);
  assignment.set_patience_ms(absl::ToInt64Milliseconds(job.timeouts.for_agents()));
  assignment.set_faulted_step(job.recovery.moved_after_step);
  for (const v1::Error& incident : job.recovery.incidents) {
    assignment.set_faulted_step(std::max(assignment.faulted_step(), incident.step()));
    if (incident.kind() == v1::Error::SILENT_CORRUPTION && !incident.has_recovery())
      assignment.set_after_corruption(true);
  }
  if (gang == kDriverRole && !job.recovery.incidents.empty())
    *assignment.mutable_last_error() = job.recovery.incidents.back();

  Command(seat.node, std::move(command));
  return id;
}

void Transition::LaunchDriver(JobRecord& job) {
  Launch(job, std::string(kDriverRole), 0, 1, job.submission.driver(),
         {.node = job.placement.home_node});
}

void Transition::Respond(const JobRecord& job, ProcessId process, int64_t request,
                         const wire::Response& response) {
  wire::AgentCommand command;
  (*command.mutable_deliver()->mutable_requests())[process] = request;
  *command.mutable_deliver()->mutable_response() = response;
  Command(job.processes.at(process).seat.node, std::move(command));
}

void Transition::Refuse(const JobRecord& job, ProcessId process, int64_t request,
                        const absl::Status& why) {
  wire::Response response;
  *response.mutable_outcome() = ToOutcome(why);
  Respond(job, process, request, response);
}

void Transition::EndJob(JobRecord& job, JobState outcome,
                        const std::function<bool()>& keep_processes) {
  if (job.ended()) return;
  job.state = outcome;
  job.ended_by_wall = wall;
  job.waiting_for.clear();
  job.ForgetEvidence();
  job.path_checks.clear();

  job.secrets.clear();
  job.submission.clear_secrets();
  job.submission.clear_env();
  std::string().swap(*job.submission.mutable_argument());
  Changed(job);
  state.unsaved.submissions.insert(job.number);
  commands.log.push_back({LogLevel::kInfo, absl::StrCat("job ", job.id, " ", StateName(outcome))});
  if (!keep_processes || !keep_processes()) StopProcesses(job);
  if (job.settled()) settled.insert(job.number);
  state.reschedule = true;
}

void Transition::FailJob(JobRecord& job, v1::Error error, const std::set<ProcessId>& culprits) {
  *error.mutable_time() = StampOf(wall);
  if (job.state == JobState::kPending) job.error_file = job.submission.error_file();
  job.error_recorded = job.error_file.empty();
  RecordError(job, error);
  commands.log.push_back({LogLevel::kError, absl::StrCat("job ", job.id, ": ", error.summary())});
  job.error = std::move(error);
  EndJob(job, JobState::kFailed,
         [&] { return job.submission.keep_alive() || BeginRescue(*this, job, culprits); });
}

void Transition::RecordError(const JobRecord& job, const v1::Error& error) {
  if (job.error_file.empty()) return;
  // A training driver reports the error file in its run folder only after it has claimed that
  // folder. The error is then written only if the job still owns the folder.
  const bool has_claimed = job.started_by_wall && !job.submission.keeps_error_file() &&
                           !job.submission.run_folder().empty() &&
                           job.error_file == job.submission.error_file();
  commands.errors.push_back({job.number, job.error_file, error, has_claimed ? job.id : ""});
}

void Transition::StopProcesses(JobRecord& job) {
  if (job.stopped_at) return;
  job.stopped_at = now();
  Changed(job);
  if (job.rescue.stage != Rescue::Stage::kNone && job.settled()) settled.insert(job.number);
  for (const auto& [id, process] : job.processes) {
    if (process.gone) continue;
    wire::AgentCommand command;
    command.set_stop(id);
    Command(process.seat.node, std::move(command));
  }
}

void Transition::Dismiss(JobRecord& job, ProcessRecord& process) {
  if (std::exchange(process.dismissed, true)) return;
  Changed(job, process);
  if (process.gone) return;
  wire::AgentCommand command;
  command.set_stop(process.id);
  Command(process.seat.node, std::move(command));
}

void Transition::Reset(JobRecord& job, ProcessRecord& process) {
  process.resetting = true;
  Changed(job, process);
  wire::AgentCommand command;
  command.mutable_reset()->set_process(process.id);
  command.mutable_reset()->set_attempt(job.recovery.attempt);
  Command(process.seat.node, std::move(command));
}

void Transition::AskDriverToWindDown(const JobRecord& job) {
  wire::AgentCommand command;
  command.set_wind_down(job.driver);
  Command(job.placement.home_node, std::move(command));
}

void Transition::WriteOff(JobRecord& job, ProcessRecord& process) {
  if (process.gone || std::exchange(process.written_off, true)) return;
  --job.awaited_processes;
  Changed(job, process);
  if (job.settled()) settled.insert(job.number);
}

void Transition::MarkGone(JobRecord& job, ProcessRecord& process) {
  if (std::exchange(process.gone, true)) return;
  if (!process.written_off) --job.awaited_processes;
  --job.live_processes;
  state.job_of_process.erase(process.id);
  Changed(job, process);
  if (job.settled()) settled.insert(job.number);
}

void Transition::ClearGroups(JobRecord& job) {
  for (const auto& [name, group] : std::exchange(job.groups, {})) ChangedGroup(job, name);
}

void Transition::ForgetAgent(JobRecord& job, const std::string& node) {
  if (!job.agents.contains(node)) return;
  wire::AgentCommand command;
  command.set_forget_job(job.id);
  Command(node, std::move(command));
  job.agents.erase(node);
  ChangedLayout(job);
}

}  // namespace rankherd
