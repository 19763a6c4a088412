#include "controller/transition.h"

#include <utility>

#include "common/status.h"

namespace rankherd {

ProcessId Transition::Launch(JobRecord& job, const std::string& gang, int rank, int gang_size,
                             const std::string& program, const Seat& seat) {
  const ProcessId id = ++state.last_id;
  job.processes[id] = {.gang = gang, .rank = rank, .seat = seat};
  ++job.live_processes;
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
  if (gang == kDriverRole) assignment.set_argument(job.submission.argument());
  commands.to_agents.push_back({seat.node, std::move(command)});
  return id;
}

void Transition::Respond(const JobRecord& job, ProcessId process, int64_t request,
                         wire::Response response) {
  response.set_id(request);
  wire::AgentCommand command;
  command.mutable_deliver()->set_process(process);
  *command.mutable_deliver()->mutable_response() = std::move(response);
  commands.to_agents.push_back({job.processes.at(process).seat.node, std::move(command)});
}

void Transition::Refuse(const JobRecord& job, ProcessId process, int64_t request,
                        const absl::Status& why) {
  wire::Response response;
  *response.mutable_outcome() = ToOutcome(why);
  Respond(job, process, request, std::move(response));
}

}  // namespace rankherd
