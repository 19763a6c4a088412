#include "scheduler/queue.h"

#include <algorithm>
#include <limits>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"

namespace rankherd {
namespace {

// Only this many blocked jobs at the front of the queue are protected from being overtaken, which
// bounds the work for each job that starts. Later jobs gain protection as they move up.
constexpr size_t kMaxProtectedJobs = 16;

void ForEachSeat(const Placement& placement, const std::vector<NodeCapacity>& nodes,
                 absl::FunctionRef<void(size_t node, int slot)> visit) {
  for (const std::vector<Seat>& gang : placement.gangs) {
    for (const Seat& seat : gang) {
      const auto node = std::ranges::lower_bound(nodes, seat.node, {}, &NodeCapacity::name);
      if (node != nodes.end() && node->name == seat.node) visit(node - nodes.begin(), seat.slot);
    }
  }
}

bool IsHarmless(const Placement& placement, const WaitingJob& blocked,
                const std::vector<RunningJob>& running, const std::vector<NodeCapacity>& nodes) {
  const std::vector<int> usable = UsableSlots(blocked.demand, nodes);
  std::vector<int> room = usable;
  const auto take = [&](size_t node, int /*slot*/) { room[node] = std::max(room[node] - 1, 0); };
  ForEachSeat(placement, nodes, take);
  if (room == usable) return true;
  for (const RunningJob& job : running) {
    if (job.started > blocked.place.submitted && job.place.IsBehind(blocked.place))
      ForEachSeat(*job.placement, nodes, take);
  }
  return Fits(blocked.demand, std::move(room));
}

// Returns the first job in `blocked` that `job` may not overtake. If there is none, it adds the
// slots of `job` to the `overtaken_slots` of each job that it may delay, and returns null.
const WaitingJob* Overtake(const WaitingJob& job, const std::vector<WaitingJob*>& blocked,
                           const std::vector<RunningJob>& running,
                           const std::vector<NodeCapacity>& nodes) {
  std::vector<WaitingJob*> delayed;
  for (WaitingJob* ahead : blocked) {
    if (IsHarmless(std::get<Placement>(job.outcome), *ahead, running, nodes)) continue;
    if (ahead->place.priority > job.place.priority ||
        ahead->overtaken_slots + job.demand.slots() >= ahead->demand.slots()) {
      return ahead;
    }
    delayed.push_back(ahead);
  }
  for (WaitingJob* ahead : delayed) ahead->overtaken_slots += job.demand.slots();
  return nullptr;
}

}  // namespace

void ChooseJobsToStart(std::vector<WaitingJob>& waiting, std::vector<RunningJob> running,
                       std::vector<NodeCapacity> nodes) {
  std::ranges::sort(
      waiting, [](const auto& one, const auto& other) { return other.place.IsBehind(one.place); });
  std::vector<WaitingJob*> blocked;
  for (WaitingJob& job : waiting) {
    job.outcome = Place(job.demand, nodes);
    if (std::holds_alternative<Placement>(job.outcome)) {
      if (const WaitingJob* ahead = Overtake(job, blocked, running, nodes)) {
        job.outcome = NoPlacement{
            true, absl::StrCat("job ", ahead->id, ", which ",
                               ahead->place.priority > job.place.priority ? "has a higher priority"
                                                                          : "came first")};
      }
    }
    if (const auto* placement = std::get_if<Placement>(&job.outcome)) {
      ForEachSeat(*placement, nodes,
                  [&](size_t node, int slot) { std::erase(nodes[node].free_slots, slot); });
      running.push_back({job.place, std::numeric_limits<int64_t>::max(), placement});
    } else if (std::get<NoPlacement>(job.outcome).fits_later &&
               blocked.size() < kMaxProtectedJobs) {
      blocked.push_back(&job);
    }
  }
}

}  // namespace rankherd
