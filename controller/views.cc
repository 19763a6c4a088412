#include "controller/views.h"

#include <algorithm>

#include "common/status.h"

namespace rankherd {
namespace {

v1::JobStatus JobHeadline(const JobRecord& job) {
  v1::JobStatus status;
  status.set_id(job.id);
  status.set_name(job.submission.name());
  status.set_state(StateName(job.state));
  status.set_step(job.finished_steps);
  status.set_total_steps(job.total_steps);
  status.set_waiting_for(job.waiting_for);
  if (job.error) *status.mutable_error() = *job.error;
  return status;
}

std::string_view ActorState(const JobRecord& job, const ProcessRecord& process,
                            const v1::ActorRef& actor) {
  const auto is_actor = [&](const v1::ActorRef& culprit) {
    return culprit.role() == actor.role() && culprit.rank() == actor.rank();
  };
  if (job.error && std::ranges::any_of(job.error->culprits(), is_actor)) return "FAILED";
  if (process.gone) return "STOPPED";
  const bool ready = process.gang == kDriverRole ? process.pid != 0 : !process.address.empty();
  return ready ? "RUNNING" : "STARTING";
}

std::string_view ActorPhase(const JobRecord& job, const ProcessRecord& process,
                            const v1::ActorRef& actor) {
  if (process.gang == kDriverRole) return job.phase.name();
  if (process.activity.role() == actor.role()) return process.activity.method();
  return "idle";
}

v1::JobStatus DescribeJob(const JobRecord& job) {
  v1::JobStatus status = JobHeadline(job);
  for (const auto& [id, process] : job.processes) {
    for (const v1::ActorRef& actor : ActorsOf(process)) {
      v1::ActorStatus& entry = *status.add_actors();
      entry.set_role(actor.role());
      entry.set_rank(actor.rank());
      entry.set_node(actor.node());
      entry.set_pid(actor.pid());
      entry.set_state(ActorState(job, process, actor));
      entry.set_phase(ActorPhase(job, process, actor));
    }
  }
  return status;
}

}  // namespace

std::string_view StateName(JobState state) {
  switch (state) {
    case JobState::kPending:
      return "PENDING";
    case JobState::kRunning:
      return "RUNNING";
    case JobState::kSucceeded:
      return "SUCCEEDED";
    case JobState::kFailed:
      return "FAILED";
    case JobState::kCancelled:
      return "CANCELLED";
  }
  return "";
}

std::vector<v1::ActorRef> ActorsOf(const ProcessRecord& process) {
  std::vector<std::string> roles(process.activity.roles().begin(), process.activity.roles().end());
  if (roles.empty()) roles.push_back(process.gang);
  std::vector<v1::ActorRef> actors;
  for (const std::string& role : roles) {
    v1::ActorRef& actor = actors.emplace_back();
    actor.set_role(role);
    actor.set_rank(process.rank);
    actor.set_node(process.seat.node);
    actor.set_pid(process.pid);
  }
  return actors;
}

absl::StatusOr<const JobRecord*> FindJob(const ClusterState& state, std::string_view id) {
  const JobRecord* named = nullptr;
  for (const auto& [number, job] : state.jobs) {
    if (job.id == id) return &job;
    if (job.submission.name() == id) named = &job;
  }
  if (named != nullptr) return named;
  return absl::NotFoundError(
      absl::StrCat("there is no job '", id, "'; `rankherd status` lists them"));
}

absl::StatusOr<const ProcessRecord*> FindProcess(const JobRecord& job, std::string_view actor) {
  for (const auto& [id, process] : job.processes) {
    for (const v1::ActorRef& hosted : ActorsOf(process)) {
      if (absl::StrCat(hosted.role(), "/", hosted.rank()) == actor) return &process;
    }
  }
  return absl::NotFoundError(absl::StrCat("job ", job.id, " has no actor '", actor,
                                          "'; `rankherd status ", job.id, "` lists them"));
}

absl::StatusOr<v1::ClusterStatus> DescribeCluster(const ClusterState& state,
                                                  std::string_view job_id) {
  v1::ClusterStatus status;
  for (const auto& [name, node] : state.nodes) {
    v1::NodeStatus& entry = *status.add_nodes();
    entry.set_name(name);
    entry.set_state(node.connected ? "READY" : "LOST");
    entry.set_slots(static_cast<int>(node.slots.size()));
    entry.set_free_slots(node.connected ? static_cast<int>(std::ranges::count(node.slots, 0)) : 0);
    entry.set_device(node.device);
  }
  if (job_id.empty()) {
    for (const auto& [number, job] : state.jobs) *status.add_jobs() = DescribeJob(job);
  } else {
    RH_ASSIGN(const JobRecord* job, FindJob(state, job_id));
    *status.add_jobs() = DescribeJob(*job);
  }
  return status;
}

wire::JobUpdate UpdateSince(const JobRecord& job, int64_t next_note) {
  wire::JobUpdate update;
  *update.mutable_status() = JobHeadline(job);
  for (int64_t i = std::max<int64_t>(next_note - job.dropped_notes, 0); i < std::ssize(job.notes);
       ++i) {
    *update.add_notes() = job.notes[i];
  }
  update.set_next_note(job.dropped_notes + std::ssize(job.notes));
  update.set_settled(job.settled());
  return update;
}

}  // namespace rankherd
