// Which job holds which slot.
#include "absl/strings/str_cat.h"
#include "controller/transition.h"

namespace rankherd {
namespace {

std::vector<NodeCapacity> Capacities(const ClusterState& state) {
  std::vector<NodeCapacity> capacities;
  for (const auto& [name, node] : state.nodes) {
    if (!node.connected) continue;
    NodeCapacity& capacity = capacities.emplace_back();
    capacity.name = name;
    capacity.has_gpus = node.device == "cuda";
    capacity.slots = static_cast<int>(node.slots.size());
    for (int slot = 0; slot < capacity.slots; ++slot) {
      if (node.slots[slot] == 0) capacity.free_slots.push_back(slot);
    }
  }
  return capacities;
}

void StartJob(Transition& transition, JobRecord& job, Placement placement) {
  for (const std::vector<Seat>& gang : placement.gangs) {
    for (const Seat& seat : gang) {
      transition.state.nodes.at(seat.node).slots[seat.slot] = job.number;
      job.nodes.insert(seat.node);
    }
  }
  job.nodes.insert(placement.home_node);
  job.reviewed_at = transition.now();
  job.placement = std::move(placement);
  job.state = JobState::kRunning;
  job.waiting_for.clear();
  job.phase.set_name("startup");
  job.driver = transition.Launch(job, std::string(kDriverRole), 0, 1, job.submission.driver(),
                                 {.node = job.placement.home_node});
  transition.commands.log.push_back(absl::StrCat("job ", job.id, " RUNNING"));
}

// In order of submission, so that small jobs cannot starve a large one. A job that needs more
// nodes than there are holds nobody up.
void StartPendingJobs(Transition& transition) {
  const JobRecord* first_in_line = nullptr;
  for (auto& [number, job] : transition.state.jobs) {
    if (job.state != JobState::kPending) continue;
    Demand demand = {.device = job.submission.device(), .gang_sizes = {}};
    for (const auto& reservation : job.submission.reservations()) {
      demand.gang_sizes.push_back(reservation.slots());
    }
    auto result = Place(demand, Capacities(transition.state));
    if (const auto* refusal = std::get_if<NoPlacement>(&result)) {
      job.waiting_for = refusal->reason;
      if (refusal->fits_later && first_in_line == nullptr) first_in_line = &job;
    } else if (first_in_line != nullptr) {
      job.waiting_for = absl::StrCat("job ", first_in_line->id, ", which came first");
    } else {
      StartJob(transition, job, std::get<Placement>(std::move(result)));
    }
  }
}

void FreeSlotsOfSettledJobs(ClusterState& state) {
  for (auto& [name, node] : state.nodes) {
    for (JobNumber& holder : node.slots) {
      if (holder != 0 && state.jobs.at(holder).settled()) holder = 0;
    }
  }
  // A process that was written off may still be using its device.
  for (const auto& [number, job] : state.jobs) {
    if (!job.settled() || job.live_processes == 0) continue;
    for (const auto& [id, process] : job.processes) {
      if (!process.gone && process.seat.slot >= 0)
        state.nodes.at(process.seat.node).slots[process.seat.slot] = number;
    }
  }
}

void ForgetOldJobs(std::map<JobNumber, JobRecord>& jobs) {
  int settled = 0;
  for (auto job = jobs.end(); job != jobs.begin();) {
    --job;
    if (job->second.ended() && job->second.live_processes == 0 && ++settled > kMaxSettledJobs)
      job = jobs.erase(job);
  }
}

}  // namespace

void Reschedule(Transition& transition) {
  FreeSlotsOfSettledJobs(transition.state);
  ForgetOldJobs(transition.state.jobs);
  StartPendingJobs(transition);
}

}  // namespace rankherd
