// This file chooses the slots on which a restarted job continues. A rank keeps its slot unless the
// slot is unusable or has had repeated faults, or the job is moving.
#include <algorithm>
#include <ranges>
#include <span>

#include "absl/functional/function_ref.h"
#include "common/status.h"
#include "common/text.h"
#include "controller/core/history.h"
#include "controller/core/transition.h"

namespace rankherd {
namespace {

// A job moves off a slot whose worker has been blamed this many times, if another slot is free.
constexpr int kMaxStrikes = 2;

// A range of consecutive ranks that must share a node, and therefore move together.
struct RankRun {
  int gang;
  int first;
  int size;
};

std::span<Seat> SeatsOf(JobRecord& job, const RankRun& run) {
  return std::span(job.placement.gangs[run.gang]).subspan(run.first, run.size);
}

std::vector<RankRun> RunsWith(const JobRecord& job, absl::FunctionRef<bool(const Seat&)> is_bad) {
  std::vector<RankRun> runs;
  for (int gang = 0; gang < std::ssize(job.placement.gangs); ++gang) {
    const std::span<const Seat> seats = job.placement.gangs[gang];
    const int size = std::max(job.submission.reservations(gang).together(), 1);
    for (int first = 0; first < std::ssize(seats); first += size) {
      if (std::ranges::any_of(seats.subspan(first, size), is_bad))
        runs.push_back({gang, first, size});
    }
  }
  return runs;
}

bool IsUnusable(const ClusterState& state, const JobRecord& job, const Seat& seat) {
  return !IsHeld(state, job, seat) || state.nodes.at(seat.node).lost ||
         state.nodes.at(seat.node).offer.set_aside().contains(seat.slot) ||
         job.lost_nodes.contains(seat.node) || job.recovery.quarantined.contains(seat);
}

int StrikesOf(const JobRecord& job, const Seat& seat) {
  const auto found = job.recovery.strikes.find(seat);
  return found == job.recovery.strikes.end() ? 0 : found->second;
}

// Finds free slots for `runs`. Each run becomes one gang of the resulting placement. Slots with
// repeated faults are used only if the runs do not fit otherwise.
std::variant<Placement, NoPlacement> PlaceRuns(const ClusterState& state, const JobRecord& job,
                                               const std::vector<RankRun>& runs) {
  Demand demand = DemandOf(job.submission);
  demand.device = job.placement.on_gpus ? "cuda" : "cpu";
  demand.gangs.clear();
  for (const RankRun& run : runs) demand.gangs.push_back({.size = run.size, .together = run.size});
  const std::vector<NodeCapacity> all = CapacitiesOf(state);
  std::vector<NodeCapacity> trusted = all;
  for (NodeCapacity& node : trusted)
    std::erase_if(node.free_slots,
                  [&](int slot) { return StrikesOf(job, {node.name, slot}) >= kMaxStrikes; });
  std::variant<Placement, NoPlacement> placed = Place(demand, trusted);
  return std::holds_alternative<Placement>(placed) ? placed : Place(demand, all);
}

// Stops the workers in `seats`. The job holds on to the slots for now, and to the bad ones until it
// ends.
void Vacate(Transition& transition, JobRecord& job, std::span<const Seat> seats) {
  const std::set<Seat> left(seats.begin(), seats.end());
  for (auto& [id, process] : job.processes) {
    if (left.contains(process.seat)) transition.Dismiss(job, process);
  }
  for (const Seat& seat : seats) {
    if (!IsHeld(transition.state, job, seat)) continue;
    (StrikesOf(job, seat) >= kMaxStrikes ? job.recovery.quarantined : job.recovery.vacated)
        .insert(seat);
  }
}

void Take(Transition& transition, JobRecord& job, const Seat& seat) {
  NodeRecord& node = transition.state.nodes.at(seat.node);
  node.slots[seat.slot] = job.number;
  transition.Changed(node);
  transition.Changed(job);
  transition.ChangedLayout(job);
  job.recovery.quarantined.erase(seat);
  job.recovery.vacated.erase(seat);
  job.lost_nodes.erase(seat.node);
}

void Move(Transition& transition, JobRecord& job, const std::vector<RankRun>& runs,
          const Placement& to) {
  for (size_t i = 0; i < runs.size(); ++i) {
    const std::span<Seat> seats = SeatsOf(job, runs[i]);
    Vacate(transition, job, seats);
    std::ranges::copy(to.gangs[i], seats.begin());
    for (const Seat& seat : seats) Take(transition, job, seat);
  }
}

// Gives a gang another number of seats. Its ranks are renumbered, so all of its workers are
// replaced.
void Resize(Transition& transition, JobRecord& job, int gang, std::vector<Seat> seats) {
  wire::Submission::Reservation& reservation = *job.submission.mutable_reservations(gang);
  if (reservation.full_slots() == 0) reservation.set_full_slots(reservation.slots());
  reservation.set_slots(static_cast<int>(seats.size()));
  transition.state.unsaved.submissions.insert(job.number);
  AddNote(job, absl::StrCat("going on with ", reservation.slots(), " of the ",
                            reservation.full_slots(), " ranks of ", reservation.gang()));
  Vacate(transition, job, job.placement.gangs[gang]);
  for (const Seat& seat : seats) Take(transition, job, seat);
  job.placement.gangs[gang] = std::move(seats);
}

// Returns the seats of each gang without the `lost` ranks. Returns nullopt if one of their gangs
// may not shrink, or would have too few ranks left.
std::optional<std::vector<std::vector<Seat>>> SeatsWithout(const JobRecord& job,
                                                           const std::vector<RankRun>& lost) {
  std::vector<std::vector<Seat>> kept = job.placement.gangs;
  for (const RankRun& run : std::views::reverse(lost))
    kept[run.gang].erase(kept[run.gang].begin() + run.first,
                         kept[run.gang].begin() + run.first + run.size);
  for (const RankRun& run : lost) {
    const int unit = job.submission.reservations(run.gang).shrinks_by();
    if (unit == 0 || std::ssize(kept[run.gang]) < unit) return std::nullopt;
    kept[run.gang].resize(kept[run.gang].size() / unit * unit);
  }
  return kept;
}

// Removes the `lost` ranks from their gangs. Returns false and changes nothing if it cannot.
bool Shrink(Transition& transition, JobRecord& job, const std::vector<RankRun>& lost) {
  const std::optional<std::vector<std::vector<Seat>>> kept = SeatsWithout(job, lost);
  for (int gang = 0; kept && gang < std::ssize(*kept); ++gang) {
    if ((*kept)[gang].size() != job.placement.gangs[gang].size())
      Resize(transition, job, gang, (*kept)[gang]);
  }
  return kept.has_value();
}

// Returns as many free seats as a gang that has shrunk could take back.
std::vector<Seat> SeatsToGrowBy(const ClusterState& state, const JobRecord& job, int gang) {
  const wire::Submission::Reservation& reservation = job.submission.reservations(gang);
  const int together = std::max(reservation.together(), 1);
  if (!job.submission.recovery().grows() || reservation.full_slots() <= reservation.slots())
    return {};
  int64_t room = 0;
  for (const NodeCapacity& node : CapacitiesOf(state))
    room += node.standing == NodeCapacity::Standing::kOpen ? std::ssize(node.free_slots) : 0;
  const int unit = reservation.shrinks_by();
  for (int64_t more =
           std::min<int64_t>(reservation.full_slots() - reservation.slots(), room) / unit * unit;
       more > 0; more -= unit) {
    const auto placed =
        PlaceRuns(state, job, std::vector(more / together, RankRun{gang, 0, together}));
    if (const auto* placement = std::get_if<Placement>(&placed)) {
      const auto seats = std::views::join(placement->gangs);
      return {seats.begin(), seats.end()};
    }
  }
  return {};
}

std::vector<RankRun> RunsToEvacuate(const ClusterState& state, const JobRecord& job) {
  return RunsWith(job, [&](const Seat& seat) { return state.nodes.at(seat.node).evacuated; });
}

// Takes the job off the nodes that are being evacuated, and lets it grow, as far as that is
// possible.
void TakeBetterSeats(Transition& transition, JobRecord& job) {
  if (const std::vector<RankRun> runs = RunsToEvacuate(transition.state, job); !runs.empty()) {
    const std::variant<Placement, NoPlacement> placed = PlaceRuns(transition.state, job, runs);
    if (const auto* placement = std::get_if<Placement>(&placed)) {
      Move(transition, job, runs, *placement);
    } else {
      Shrink(transition, job, runs);
    }
  }
  for (int gang = 0; gang < std::ssize(job.placement.gangs); ++gang) {
    std::vector<Seat> seats = SeatsToGrowBy(transition.state, job, gang);
    if (seats.empty()) continue;
    seats.insert(seats.begin(), job.placement.gangs[gang].begin(), job.placement.gangs[gang].end());
    Resize(transition, job, gang, std::move(seats));
  }
}

// Returns whether the job has been asked to stop and can be rescued. A rescue needs no new slots,
// so such a job need not wait for any.
bool IsRescuedInstead(const JobRecord& job) {
  return job.winding_down && !job.submission.recovery().rescuer().empty();
}

bool MayWaitLonger(const JobRecord& job, absl::Time now) {
  return now - job.recovery.since < job.timeouts.schedule && !job.winding_down;
}

void FailForWaiting(Transition& transition, JobRecord& job, std::string_view hint) {
  if (IsRescuedInstead(job)) return StopWithRescue(transition, job);
  v1::Error error =
      MakeError(v1::Error::UNSCHEDULABLE,
                absl::StrCat("the job has waited ", Rounded(transition.now() - job.recovery.since),
                             " for ", job.waiting_for),
                hint);
  error.set_step(job.phase.step());
  error.set_phase(job.phase.name());
  transition.FailJob(job, std::move(error));
}

// Finds new slots for the `lost` ranks, and returns whether the job can continue. If there are
// none, a job that can grow back shrinks at once. Any other job waits, and then shrinks or ends.
bool Replace(Transition& transition, JobRecord& job, const std::vector<RankRun>& lost) {
  const std::variant<Placement, NoPlacement> placed = PlaceRuns(transition.state, job, lost);
  if (const auto* placement = std::get_if<Placement>(&placed)) {
    Move(transition, job, lost, *placement);
    return true;
  }
  job.waiting_for = "slots in place of those that it lost: " + std::get<NoPlacement>(placed).reason;
  const bool may_wait = MayWaitLonger(job, transition.now());
  if ((!may_wait || job.submission.recovery().grows()) && !IsRescuedInstead(job) &&
      Shrink(transition, job, lost))
    return true;
  if (may_wait) return false;
  FailForWaiting(transition, job,
                 "--resume goes on from its newest checkpoint. With recovery.shrink, a job goes on "
                 "with fewer ranks.");
  return false;
}

// Chooses a new node for the driver, and returns whether there is one. Ends the job once it has
// waited too long for a node.
bool ReplaceHome(Transition& transition, JobRecord& job) {
  if (!job.placement.gangs.empty()) {
    job.placement.home_node = job.placement.gangs.front().front().node;
    return true;
  }
  const std::variant<Placement, NoPlacement> placed = PlaceRuns(transition.state, job, {});
  if (const auto* placement = std::get_if<Placement>(&placed)) {
    job.placement.home_node = placement->home_node;
    return true;
  }
  job.waiting_for = std::get<NoPlacement>(placed).reason;
  if (!MayWaitLonger(job, transition.now()))
    FailForWaiting(transition, job,
                   "Add a node. timeouts.schedule sets how long a job waits for one.");
  return false;
}

}  // namespace

bool CouldMoveFrom(const ClusterState& state, const JobRecord& job, const std::set<Seat>& seats) {
  const auto runs = RunsWith(job, [&](const Seat& seat) { return seats.contains(seat); });
  return std::holds_alternative<Placement>(PlaceRuns(state, job, runs));
}

bool HasBetterSeats(const ClusterState& state, const JobRecord& job) {
  if (state.nodes.at(job.placement.home_node).evacuated && !job.placement.gangs.empty() &&
      !state.nodes.at(job.placement.gangs.front().front().node).evacuated)
    return true;
  if (const std::vector<RankRun> runs = RunsToEvacuate(state, job);
      !runs.empty() &&
      (std::holds_alternative<Placement>(PlaceRuns(state, job, runs)) || SeatsWithout(job, runs)))
    return true;
  return std::ranges::any_of(std::views::iota(0, static_cast<int>(job.placement.gangs.size())),
                             [&](int gang) { return !SeatsToGrowBy(state, job, gang).empty(); });
}

void EraseProcess(Transition& transition, JobRecord& job, ProcessRecord& process) {
  // A process that has not been reaped may still be using its device.
  if (!process.gone && process.seat.slot >= 0) job.recovery.quarantined.insert(process.seat);
  transition.MarkGone(job, process);
  transition.Changed(job);
  transition.Changed(job, process);
  job.ForgetEvidence();
  job.processes.erase(ProcessId{process.id});
}

bool Reseat(Transition& transition, JobRecord& job) {
  ClusterState& state = transition.state;
  // After a restart, the controller must wait to learn which nodes are still there.
  if (std::ranges::any_of(state.nodes, [](const auto& entry) { return entry.second.returning; }))
    return false;
  const auto lost = RunsWith(job, [&](const Seat& seat) { return IsUnusable(state, job, seat); });
  if (!lost.empty() && !Replace(transition, job, lost)) return false;

  if (job.recovery.moving) TakeBetterSeats(transition, job);

  const auto suspect =
      RunsWith(job, [&](const Seat& seat) { return StrikesOf(job, seat) >= kMaxStrikes; });
  const std::variant<Placement, NoPlacement> better = PlaceRuns(state, job, suspect);
  if (const auto* to = std::get_if<Placement>(&better); to != nullptr && lost.empty()) {
    const auto is_clean = [&](const Seat& seat) { return StrikesOf(job, seat) < kMaxStrikes; };
    if (std::ranges::all_of(std::views::join(to->gangs), is_clean))
      Move(transition, job, suspect, *to);
  }

  const std::string& home = job.placement.home_node;
  const bool home_node_lost =
      job.lost_nodes.contains(home) || !state.nodes.contains(home) || state.nodes.at(home).lost;
  if ((home_node_lost || (job.recovery.moving && state.nodes.at(home).evacuated)) &&
      !ReplaceHome(transition, job))
    return false;
  for (auto& [id, process] : job.processes) {
    if (job.IsResident(process) && (home_node_lost || process.seat.node != home))
      transition.Dismiss(job, process);
  }
  job.nodes = NodesOf(job.placement);
  transition.Changed(job);
  transition.ChangedLayout(job);
  state.reschedule = true;
  return true;
}

}  // namespace rankherd
