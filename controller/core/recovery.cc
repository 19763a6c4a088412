// This file recovers a job from an error, up to the launch of a new driver. The stages are:
//
//   verdict ──▶ lingering ──▶ clearing ──▶ seating ──▶ a new driver ──▶ it reports where it goes on
//
// While lingering, healthy processes may finish a phase that changes the job's state. Clearing
// stops the driver and the failed workers, and resets the other workers. Seating finds slots for
// the ranks that have lost theirs.
//
// The controller only replaces processes. A worker that is reset keeps the state that its actors
// hand over. The new driver builds its groups again under a new epoch, and decides which of that
// state it can use.
#include <algorithm>
#include <ranges>

#include "common/actor_names.h"
#include "common/observer_clock.h"
#include "common/status.h"
#include "common/text.h"
#include "common/timestamps.h"
#include "controller/core/history.h"
#include "controller/core/transition.h"
#include "controller/core/views.h"
#include "controller/diagnosis/activity.h"

namespace rankherd {
namespace {

// The time that a worker gets to abandon its call and abort its communicators. On a GPU, the worker
// must also wait for its running kernels.
constexpr absl::Duration kResetTimeout = absl::Seconds(10);
constexpr size_t kMaxIncidents = 20;

bool IsRecoverable(v1::Error::Kind kind, const wire::Submission::Recovery& rules) {
  if (kind == v1::Error::NODE_LOST) return !rules.fixed_nodes();
  return kind == v1::Error::WORKER_CRASHED || kind == v1::Error::WORKER_FROZEN ||
         kind == v1::Error::WORKER_HUNG || kind == v1::Error::DEVICE_ERROR ||
         kind == v1::Error::NETWORK_FAULT || kind == v1::Error::SILENT_CORRUPTION;
}

bool IsSameError(const v1::Error& a, const v1::Error& b) {
  const auto culprit = [](const v1::Error& error) {
    return error.culprits().empty() ? "" : LabelOf(error.culprits(0));
  };
  return a.kind() == b.kind() && a.step() == b.step() && a.phase() == b.phase() &&
         culprit(a) == culprit(b);
}

// The restart limits that a fault counts against, with the same keys as Recovery::restarts.
using RestartLimits = std::map<std::string, int>;

RestartLimits LimitsFor(const JobRecord& job, const std::set<ProcessId>& culprits) {
  const RestartLimits::value_type common = {"", job.submission.recovery().max_restarts()};
  if (culprits.empty()) return {common};
  RestartLimits limits;
  for (const ProcessId id : culprits) {
    const auto gang = job.gangs.find(job.processes.at(id).gang);
    const std::optional<int> own =
        gang == job.gangs.end() ? std::nullopt : gang->second.max_restarts;
    limits.insert(own ? RestartLimits::value_type(gang->first, *own) : common);
  }
  return limits;
}

// Returns whether the error proves for the second time that the one slot in `seats` is unreliable.
bool CorruptsAgain(const JobRecord& job, const v1::Error& error, const std::set<Seat>& seats) {
  return error.kind() == v1::Error::SILENT_CORRUPTION && seats.size() == 1 &&
         job.recovery.corrupted.contains(*seats.begin());
}

// Returns why the job should not be restarted after a recoverable error, or an empty string if it
// should be. `seats` are the slots of the error's culprits.
std::string ReasonToGiveUp(const ClusterState& state, const JobRecord& job, const v1::Error& error,
                           const std::set<Seat>& seats, const RestartLimits& limits) {
  for (const auto& [gang, most] : limits) {
    const auto had = job.recovery.restarts.find(gang);
    if (had == job.recovery.restarts.end() || had->second < most) continue;
    return absl::StrCat(
        "it has had ", Count(most, "restart"), " without getting any further, which is ",
        gang.empty() ? "recovery.max_restarts" : "the max_restarts of gang '" + gang + "'");
  }
  if (CorruptsAgain(job, error, seats) && job.submission.recovery().fixed_nodes() &&
      !CouldMoveFrom(state, job, seats))
    return "that slot has corrupted its data twice, and there is no other";
  const auto repeats = std::ranges::count_if(job.recovery.incidents, [&](const v1::Error& earlier) {
    return IsSameError(earlier, error);
  });
  if (repeats == 0 || error.kind() == v1::Error::NODE_LOST) return "";
  const auto struck_before = [&](const Seat& seat) { return job.recovery.strikes.contains(seat); };
  const bool may_be_the_hardware = repeats == 1 && !seats.empty() &&
                                   std::ranges::all_of(seats, struck_before) &&
                                   CouldMoveFrom(state, job, seats);
  return may_be_the_hardware
             ? ""
             : absl::StrCat("it has had this error in step ", error.step(), " before");
}

// Dismisses workers that have died or failed to reset, and erases dismissed processes that have
// ended. Returns true once only workers that have been reset are left.
bool Clear(Transition& transition, JobRecord& job) {
  const absl::Duration waited = transition.now() - job.recovery.since;
  for (auto entry = job.processes.begin(); entry != job.processes.end();) {
    ProcessRecord& process = (entry++)->second;
    if (!IsAlive(process)) transition.Dismiss(job, process);
    DismissIfNotReset(transition, job, process, waited);
    if (process.dismissed &&
        (process.gone || process.written_off || waited >= kResetTimeout + kWriteOffAfter))
      EraseProcess(transition, job, process);
  }
  return std::ranges::none_of(job.processes, [](const auto& entry) {
    return entry.second.dismissed || entry.second.resetting;
  });
}

void Relaunch(Transition& transition, JobRecord& job) {
  job.recovery.stage = Recovery::Stage::kNone;
  job.recovery.moving = job.recovery.move_offered = false;
  job.waiting_for.clear();
  job.lost_nodes.clear();
  job.ForgetEvidence();
  job.reviewed_at = transition.now();
  transition.Changed(job);
  transition.LaunchDriver(job);
  if (job.winding_down) transition.AskDriverToWindDown(job);
}

// Returns the error without its bulky parts, which the terminal and the dashboard do not need.
v1::Error Abridged(v1::Error error) {
  error.clear_affected();
  for (const char* large : {"collectives", "stacks", "adapters"})
    error.mutable_evidence()->mutable_fields()->erase(large);
  return error;
}

}  // namespace

void BeginClearing(Transition& transition, JobRecord& job) {
  Recovery& recovery = job.recovery;
  recovery.stage = Recovery::Stage::kClearing;
  recovery.since = transition.now();
  ++recovery.attempt;
  transition.Changed(job);
  job.phase.set_name(kRecoveryPhase);
  job.phase_since = transition.now();
  job.gangs.clear();
  transition.ChangedLayout(job);
  transition.ClearGroups(job);
  job.path_checks.clear();
  job.driver_waits_for.clear();
  for (auto& [id, process] : job.processes) {
    if ((process.seat.slot < 0 && !job.IsResident(process)) || process.address.empty())
      transition.Dismiss(job, process);
    if (!process.dismissed) transition.Reset(job, process);
  }
}

bool HoldsState(const JobRecord& job, const ProcessRecord& process) {
  return process.is_driver() ||
         std::ranges::any_of(job.submission.reservations(), [&](const auto& reservation) {
           return reservation.gang() == process.gang && reservation.holds_state();
         });
}

bool MayLinger(const JobRecord& job) {
  const auto is_sound = [&](const auto& entry) {
    const ProcessRecord& process = entry.second;
    return !HoldsState(job, process) ||
           (!process.dismissed && IsAlive(process) && !process.concluded);
  };
  const auto advances = [&](const auto& entry) {
    return HoldsState(job, entry.second) && TimeSinceProgress(entry.second) < job.timeouts.progress;
  };
  return job.phase.name() == job.submission.recovery().fragile_phase() &&
         std::ranges::all_of(job.processes, is_sound) &&
         std::ranges::any_of(job.processes, advances);
}

void DismissIfNotReset(Transition& transition, JobRecord& job, ProcessRecord& process,
                       absl::Duration waited) {
  const bool is_stopped = absl::Milliseconds(process.vitals.stopped_ms()) >= kStoppedGrace;
  if (process.dismissed || !process.resetting || (waited < kResetTimeout && !is_stopped)) return;
  AddNote(job, absl::StrCat("warning: ", Subject({&process}), " ", DescribeActivity(process),
                            "; it cannot be reset, and is ended too"));
  transition.Dismiss(job, process);
}

bool TryToRecover(Transition& transition, JobRecord& job, v1::Error& error,
                  const std::set<ProcessId>& culprits) {
  const RestartLimits limits = LimitsFor(job, culprits);
  if (std::ranges::count(std::views::values(limits), 0) > 0 || job.submission.keep_alive() ||
      !IsRecoverable(error.kind(), job.submission.recovery()))
    return false;
  std::set<Seat> seats;
  for (const ProcessId id : culprits) {
    if (const Seat& seat = job.processes.at(id).seat; seat.slot >= 0) seats.insert(seat);
  }
  if (const std::string reason = ReasonToGiveUp(transition.state, job, error, seats, limits);
      !reason.empty()) {
    error.set_hint(absl::StrCat("The job is not restarted, as ", reason, ". ", error.hint()));
    return false;
  }

  Recovery& recovery = job.recovery;
  for (const auto& [gang, most] : limits) ++recovery.restarts[gang];
  for (const Seat& seat : seats) ++recovery.strikes[seat];
  if (CorruptsAgain(job, error, seats)) recovery.quarantined.insert(*seats.begin());
  if (error.kind() == v1::Error::SILENT_CORRUPTION && seats.size() == 1)
    recovery.corrupted.insert(*seats.begin());
  *error.mutable_time() = StampOf(transition.wall);
  transition.RecordError(job, error);
  transition.commands.log.push_back(
      {LogLevel::kWarning, absl::StrCat("job ", job.id, " RECOVERING: ", error.summary())});
  if (recovery.incidents.size() == kMaxIncidents)
    recovery.incidents.erase(recovery.incidents.begin());
  wire::Note note;
  *note.mutable_incident() = recovery.incidents.emplace_back(Abridged(error));
  AddNote(job, note);
  job.waits.clear();

  for (const ProcessId id : culprits) transition.Dismiss(job, job.processes.at(id));
  // Any other process with a fault of its own is stopped too. A process whose fault only resulted
  // from a peer's failure is kept.
  for (const Fault& fault : job.faults) {
    if (fault.standing <= Fault::Standing::kOwn)
      transition.Dismiss(job, job.processes.at(fault.process));
  }
  job.ForgetEvidence();
  recovery.stage = Recovery::Stage::kLingering;
  transition.Changed(job);
  if (culprits.empty()) BeginClearing(transition, job);
  ContinueRecovery(transition, job);
  return true;
}

void ContinueRecovery(Transition& transition, JobRecord& job) {
  if (job.recovery.stage == Recovery::Stage::kLingering) {
    if (MayLinger(job)) return;
    BeginClearing(transition, job);
  }
  if (Clear(transition, job) && Reseat(transition, job) && Clear(transition, job))
    Relaunch(transition, job);
}

void HandleRecovered(Transition& transition, JobRecord& job, const wire::Recovered& recovered) {
  v1::Error::Recovery cost;
  cost.set_step(recovered.step());
  cost.set_source(Clipped(recovered.source(), 100));
  cost.set_steps_lost(std::max(0, job.finished_steps - recovered.step()));
  double longest = -1;
  for (v1::Error& incident : job.recovery.incidents) {
    if (incident.has_recovery()) continue;
    cost.set_seconds(absl::ToDoubleSeconds(
        absl::Trunc(transition.wall - TimeOf(incident.time()), absl::Milliseconds(1))));
    longest = std::max(longest, cost.seconds());
    *incident.mutable_recovery() = cost;
    transition.RecordError(job, incident);
  }
  // A move that was put off during the recovery may be offered now.
  transition.state.reschedule = true;
  // A step that has not been reported yet does not count until its new snapshot is stored.
  CutHistoryBackTo(job, std::min(recovered.step(), job.finished_steps));
  if (longest < 0 && cost.steps_lost() > 0) {
    AddNote(job, absl::StrCat("warning: the job goes on from ", cost.source(), ", with ",
                              Count(cost.steps_lost(), "finished step"), " to do again"));
  }
  if (longest < 0) return;
  AddNote(job, absl::StrCat("recovered in ", Rounded(absl::Seconds(longest)),
                            ", and going on after step ", cost.step(), ", from ", cost.source(),
                            "; ", Count(cost.steps_lost(), "finished step"), " to do again"));
}

}  // namespace rankherd
