// This file tracks which job holds which slot. The code in scheduler/ makes the placement
// decisions.
#include <algorithm>
#include <ranges>

#include "common/run_files.h"
#include "common/status.h"
#include "common/text.h"
#include "controller/core/transition.h"
#include "scheduler/queue.h"

namespace rankherd {
namespace {

NodeCapacity CapacityOf(const ClusterState& state, const NodeRecord& node) {
  using Standing = NodeCapacity::Standing;
  NodeCapacity capacity = {.name = node.offer.name(),
                           .has_gpus = node.offer.device() == "cuda",
                           .free_slots = {},
                           .labels = {node.offer.labels().begin(), node.offer.labels().end()},
                           .standing = node.lost      ? Standing::kLost
                                       : node.drained ? Standing::kDrained
                                       : node.silent  ? Standing::kSilent
                                                      : Standing::kOpen};
  for (int slot = 0; slot < std::ssize(node.slots); ++slot) {
    const JobNumber holder = node.slots[slot];
    // A settled job still holds a slot only if the process in it could not be killed.
    if (node.offer.set_aside().contains(slot) || (holder != 0 && state.jobs.at(holder).settled())) {
      ++capacity.set_aside;
      continue;
    }
    ++capacity.slots;
    if (holder == 0) capacity.free_slots.push_back(slot);
  }
  return capacity;
}

void Free(Transition& transition, const JobRecord& job, const Seat& seat) {
  if (!IsHeld(transition.state, job, seat)) return;
  NodeRecord& node = transition.state.nodes.at(seat.node);
  node.slots[seat.slot] = 0;
  transition.Changed(node);
  transition.state.reschedule = true;
}

PlaceInLine PlaceOf(const JobRecord& job) { return {job.submission.priority(), job.number}; }

void StartJob(Transition& transition, JobRecord& job, Placement placement) {
  for (const std::vector<Seat>& gang : placement.gangs) {
    for (const Seat& seat : gang)
      transition.state.nodes.at(seat.node).slots[seat.slot] = job.number;
  }
  job.nodes = NodesOf(placement);
  for (const std::string& node : job.nodes) transition.Changed(transition.state.nodes.at(node));
  job.reviewed_at = job.phase_since = transition.now();
  job.started_by_wall = transition.wall;
  job.placement = std::move(placement);
  job.state = JobState::kRunning;
  if (job.submission.keeps_error_file()) job.error_file = job.submission.error_file();
  job.waiting_for.clear();
  job.phase.set_name(kFirstPhase);
  transition.Changed(job);
  transition.ChangedLayout(job);
  transition.LaunchDriver(job);
  transition.commands.log.push_back({LogLevel::kInfo, absl::StrCat("job ", job.id, " RUNNING")});
}

void KeepWaiting(Transition& transition, JobRecord& job, NoPlacement refusal) {
  job.waiting_for = std::move(refusal.reason);
  job.shortfalls = std::move(refusal.shortfalls);
  if (refusal.fits_later) {
    job.unfit_since.reset();
  } else if (!job.unfit_since) {
    job.unfit_since = transition.now();
  }
}

}  // namespace

Demand DemandOf(const wire::Submission& submission) {
  Demand demand = {.device = submission.device(),
                   .gangs = {},
                   .labels = {submission.labels().begin(), submission.labels().end()}};
  for (const auto& reservation : submission.reservations())
    demand.gangs.push_back({reservation.slots(), std::max(reservation.together(), 1)});
  return demand;
}

std::vector<NodeCapacity> CapacitiesOf(const ClusterState& state) {
  std::vector<NodeCapacity> nodes;
  nodes.reserve(state.nodes.size());
  for (const auto& [name, node] : state.nodes) nodes.push_back(CapacityOf(state, node));
  return nodes;
}

void StartPendingJobs(Transition& transition) {
  ClusterState& state = transition.state;
  std::vector<WaitingJob> waiting;
  std::vector<RunningJob> running;
  for (auto& [number, job] : state.jobs) {
    if (job.state != JobState::kPending) {
      // The driver's process id was assigned when the job started, so it serves as the start order.
      if (!job.settled()) running.push_back({PlaceOf(job), job.driver, &job.placement});
    } else if (job.lacks_secrets()) {
      job.waiting_for =
          "an agent to hand its secrets back to the controller, which has started again";
    } else {
      waiting.push_back({job.id, PlaceOf(job), DemandOf(job.submission), job.overtaken_slots});
    }
  }
  if (waiting.empty()) return;
  ChooseJobsToStart(waiting, std::move(running), CapacitiesOf(state));
  for (WaitingJob& decided : waiting) {
    JobRecord& job = state.jobs.at(decided.place.submitted);
    if (std::exchange(job.overtaken_slots, decided.overtaken_slots) != decided.overtaken_slots)
      transition.Changed(job);
    if (auto* placement = std::get_if<Placement>(&decided.outcome)) {
      StartJob(transition, job, std::move(*placement));
    } else {
      KeepWaiting(transition, job, std::get<NoPlacement>(std::move(decided.outcome)));
    }
  }
}

void FailIfUnschedulable(Transition& transition, JobRecord& job) {
  if (!job.unfit_since || transition.now() < *job.unfit_since + job.timeouts.schedule) return;
  v1::Error error = MakeError(
      v1::Error::UNSCHEDULABLE,
      absl::StrCat("the job has waited ", Rounded(job.timeouts.schedule), " for ", job.waiting_for),
      "Add nodes, or ask for less. timeouts.schedule sets how long a job waits for new ones.");
  AddEvidence(error, "shortfalls", std::exchange(job.shortfalls, {}));
  transition.FailJob(job, std::move(error));
}

bool IsHeld(const ClusterState& state, const JobRecord& job, const Seat& seat) {
  const auto node = state.nodes.find(seat.node);
  return node != state.nodes.end() && seat.slot < std::ssize(node->second.slots) &&
         node->second.slots[seat.slot] == job.number;
}

void ReleaseSlots(Transition& transition, JobRecord& job) {
  // A process that was written off may still be using its device.
  std::set<Seat> occupied;
  for (auto& [id, process] : job.processes) {
    if (!process.gone) occupied.insert(process.seat);
    wire::Vitals last;
    last.set_role(process.vitals.role());
    process.vitals.Swap(&last);
  }
  transition.ClearGroups(job);
  for (const auto& [node, address] : std::map(job.agents)) transition.ForgetAgent(job, node);
  if (!job.submission.run_folder().empty() && job.started_by_wall)
    transition.commands.removals.push_back(JobFolderIn(job.submission.run_folder(), job.id));
  std::vector<std::vector<Seat>> held = job.placement.gangs;
  held.emplace_back(job.recovery.quarantined.begin(), job.recovery.quarantined.end());
  held.emplace_back(job.recovery.vacated.begin(), job.recovery.vacated.end());
  for (const Seat& seat : std::views::join(held)) {
    if (!occupied.contains(seat)) Free(transition, job, seat);
  }
  transition.state.reschedule = true;
}

void ReleaseVacated(Transition& transition, JobRecord& job) {
  if (job.recovery.stage != Recovery::Stage::kNone) return;
  for (const Seat& seat : std::exchange(job.recovery.vacated, {})) {
    if (!job.recovery.quarantined.contains(seat)) Free(transition, job, seat);
  }
  std::vector<std::string> left;
  for (const auto& [node, address] : job.agents) {
    if (!job.nodes.contains(node)) left.push_back(node);
  }
  for (const std::string& node : left) transition.ForgetAgent(job, node);
}

}  // namespace rankherd
