#include "controller/transition.h"

#include <utility>

#include "common/status.h"
#include "controller/views.h"

namespace rankherd {

void Transition::Command(const std::string& node, wire::AgentCommand command) {
  NodeRecord& record = state.nodes.at(node);
  if (!record.connected) return;
  commands.to_agents.push_back({{node, record.incarnation}, record.link.Send(std::move(command))});
}

ProcessId Transition::Launch(JobRecord& job, const std::string& gang, int rank, int gang_size,
                             const std::string& program, const Seat& seat) {
  const ProcessId id = ++state.last_id;
  ProcessRecord& process = job.processes[id] = {.id = id, .gang = gang, .rank = rank, .seat = seat};
  // A job that has lost a node is about to fail, and must not touch the slots that it had there.
  process.gone = job.lost_nodes.contains(seat.node);
  if (process.gone) return id;
  ++job.live_processes;
  ++job.awaited_processes;
  state.job_of_process[id] = job.number;

  wire::AgentCommand command;
  wire::Launch& launch = *command.mutable_launch();
  launch.set_process(id);
  launch.set_program(program);
  launch.set_slot(seat.slot);
  launch.set_use_gpu(job.placement.on_gpus && seat.slot >= 0);
  *launch.mutable_env() = job.submission.env();
  wire::Assignment& assignment = *launch.mutable_assignment();
  assignment.set_job(job.id);
  assignment.set_gang(gang);
  assignment.set_rank(rank);
  assignment.set_gang_size(gang_size);
  assignment.set_debuggable(job.submission.keep_alive());
  if (gang == kDriverRole) assignment.set_argument(job.submission.argument());
  Command(seat.node, std::move(command));
  return id;
}

void Transition::Respond(const JobRecord& job, ProcessId process, int64_t request,
                         wire::Response response) {
  response.set_id(request);
  wire::AgentCommand command;
  command.mutable_deliver()->set_process(process);
  *command.mutable_deliver()->mutable_response() = std::move(response);
  Command(job.processes.at(process).seat.node, std::move(command));
}

void Transition::Refuse(const JobRecord& job, ProcessId process, int64_t request,
                        const absl::Status& why) {
  wire::Response response;
  *response.mutable_outcome() = ToOutcome(why);
  Respond(job, process, request, std::move(response));
}

void Transition::EndJob(JobRecord& job, JobState outcome) {
  if (job.ended()) return;
  job.state = outcome;
  job.waiting_for.clear();
  job.faults.clear();
  job.returned_errors.clear();
  job.findings.clear();
  job.inquest.reset();
  job.submission.clear_env();  // It may hold secrets.
  commands.log.push_back(absl::StrCat("job ", job.id, " ", StateName(outcome)));
  if (outcome != JobState::kFailed || !job.submission.keep_alive()) StopProcesses(job);
  reschedule = true;
}

void Transition::StopProcesses(JobRecord& job) {
  if (job.stopped_at) return;
  job.stopped_at = now();
  for (const auto& [id, process] : job.processes) {
    if (process.gone) continue;
    wire::AgentCommand command;
    command.set_stop(id);
    Command(process.seat.node, std::move(command));
  }
}

void AddNote(JobRecord& job, const wire::Note& note) {
  constexpr size_t kMaxNotes = 1000;
  if (note.has_step()) {
    job.finished_steps = note.step().step();
    job.total_steps = note.step().total_steps();
  }
  job.notes.push_back(note);
  if (job.notes.size() > kMaxNotes) {
    job.notes.pop_front();
    ++job.dropped_notes;
  }
}

}  // namespace rankherd
