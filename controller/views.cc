#include "controller/views.h"

#include <algorithm>
#include <cmath>

#include "absl/container/flat_hash_set.h"
#include "common/actor_names.h"
#include "common/status.h"
#include "common/text.h"
#include "controller/diagnosis/stragglers.h"
#include "controller/diagnosis/wait_graph.h"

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

std::string_view ProcessState(const JobRecord& job, const ProcessRecord& process) {
  if (process.gone) return "STOPPED";
  if (!job.ended() && job.waiting_for.empty() && IsSuspect(process)) return "SUSPECT";
  const bool ready = process.is_driver() ? process.pid != 0 : !process.address.empty();
  return ready ? "RUNNING" : "STARTING";
}

std::string_view ActorPhase(const JobRecord& job, const ProcessRecord& process,
                            const v1::ActorRef& actor) {
  const wire::Vitals& vitals = process.vitals;
  if (process.is_driver()) return job.phase.name();
  if (vitals.role() == actor.role() && vitals.calls() > vitals.replies()) return vitals.method();
  return "idle";
}

// Empty while it is advancing or idle, as most are most of the time.
std::string ProcessDetail(const ProcessRecord& process) {
  const Stance stance = StanceOf(process);
  if (stance == Stance::kDead || stance == Stance::kIdle) return "";
  return stance == Stance::kSilent || Stillness(process) >= absl::Seconds(1) ? Doing(process) : "";
}

v1::JobStatus DescribeJob(const JobRecord& job) {
  v1::JobStatus status = JobHeadline(job);
  absl::flat_hash_set<std::string> culprits;
  for (const v1::ActorRef& culprit : status.error().culprits()) culprits.insert(LabelOf(culprit));
  std::map<ProcessId, std::string> slowness;
  for (const auto& [id, seconds] :
       job.ended() ? decltype(FindStragglers(job))() : FindStragglers(job)) {
    v1::Straggler& straggler = *status.add_stragglers();
    *straggler.mutable_actor() = ActingActor(job.processes.at(id));
    straggler.set_held_up_seconds(std::round(seconds * 10) / 10);
    slowness[id] = absl::StrCat("is slow: its gang waited ", Rounded(absl::Seconds(seconds)),
                                " for it in the last minute");
  }
  for (const auto& [id, process] : job.processes) {
    std::string detail = ProcessDetail(process);
    if (detail.empty() && slowness.contains(id)) detail = slowness.at(id);
    const std::string acting = detail.empty() ? "" : ActingActor(process).role();
    for (const v1::ActorRef& actor : ActorsOf(process)) {
      v1::ActorStatus& entry = *status.add_actors();
      entry.set_role(actor.role());
      entry.set_rank(actor.rank());
      entry.set_node(actor.node());
      entry.set_pid(actor.pid());
      entry.set_state(!culprits.empty() && culprits.contains(LabelOf(actor))
                          ? "FAILED"
                          : ProcessState(job, process));
      entry.set_phase(ActorPhase(job, process, actor));
      if (actor.role() == acting) entry.set_detail(detail);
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
      if (LabelOf(hosted) == actor) return &process;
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
  update.set_kept(job.kept());
  update.set_has_error_file(!job.error_file.empty());
  return update;
}

wire::Stacks DescribeStacks(const JobRecord& job,
                            const std::map<ProcessId, wire::ProcessFindings>& findings) {
  wire::Stacks stacks;
  for (const auto& [id, process] : job.processes) {
    if (!IsAlive(process)) continue;
    wire::Stacks::Process& entry = *stacks.add_processes();
    *entry.mutable_actor() = ActingActor(process);
    const auto found = findings.find(id);
    if (found == findings.end()) {
      entry.set_doing("is on a node that does not answer");
      continue;
    }
    entry.set_doing(Doing(process));
    entry.set_stack(found->second.stack().empty()
                        ? "no stack; its state is " + found->second.kernel_state() + "\n"
                        : found->second.stack());
    for (std::string& line : DescribeRing(found->second)) entry.add_collectives(std::move(line));
  }
  for (std::string& line : WaitGraph(job).Describe()) stacks.add_waiting(std::move(line));
  return stacks;
}

}  // namespace rankherd
