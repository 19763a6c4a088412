// This file rescues a job that has ended without saving its last finished step. The stages are:
//
//   the end ──▶ lingering ──▶ resetting ──▶ saving ──▶ all processes are stopped
//
// Every ending that leaves steps unsaved goes through this code. The workers that hold the job's
// state are reset as in a recovery. Then the rescuer, a built-in driver, has the surviving workers
// write a checkpoint, from a snapshot or from their own state. That needs no collective and no new
// slot. The job is not diagnosed during a rescue, so any fault ends the rescue.

#include "absl/strings/str_cat.h"
#include "common/run_files.h"
#include "common/text.h"
#include "controller/core/history.h"
#include "controller/core/transition.h"
#include "controller/diagnosis/activity.h"

namespace rankherd {
namespace {

// A driver that has been asked to stop gets this long before its current phase may be abandoned.
constexpr absl::Duration kAbandonPhaseAfter = absl::Seconds(10);
constexpr std::string_view kStepsAreLost =
    "warning: any steps since the last checkpoint are lost: ";

bool IsSurvivor(const JobRecord& job, const ProcessRecord& process) {
  return !process.is_driver() && HoldsState(job, process) && IsAlive(process) &&
         !process.dismissed && !process.address.empty();
}

std::vector<ProcessId> SurvivorsOf(const JobRecord& job) {
  std::vector<ProcessId> survivors;
  for (const auto& [id, process] : job.processes) {
    if (IsSurvivor(job, process)) survivors.push_back(id);
  }
  return survivors;
}

// Returns the node on which the rescuer should run, or nullopt if no node has anything to save.
std::optional<std::string> NodeForRescuer(const JobRecord& job) {
  if (const std::vector<ProcessId> survivors = SurvivorsOf(job); !survivors.empty())
    return job.processes.at(survivors.front()).seat.node;
  for (const auto& [node, address] : job.agents) {
    if (job.submission.recovery().keeps_snapshots() && job.nodes.contains(node)) return node;
  }
  return std::nullopt;
}

void GiveUp(Transition& transition, JobRecord& job, std::string_view why) {
  AddNote(job, absl::StrCat(kStepsAreLost, why));
  transition.Changed(job);
  transition.StopProcesses(job);
}

void Enter(Transition& transition, JobRecord& job, Rescue::Stage stage) {
  job.rescue.stage = stage;
  job.rescue.since = transition.now();
  transition.Changed(job);
}

void ResetSurvivors(Transition& transition, JobRecord& job) {
  Enter(transition, job, Rescue::Stage::kResetting);
  ++job.recovery.attempt;
  for (auto& [id, process] : job.processes) {
    if (IsSurvivor(job, process)) {
      transition.Reset(job, process);
    } else {
      transition.Dismiss(job, process);
    }
  }
}

void AwaitResets(Transition& transition, JobRecord& job) {
  for (const ProcessId id : SurvivorsOf(job))
    DismissIfNotReset(transition, job, job.processes.at(id), transition.now() - job.rescue.since);
  const std::vector<ProcessId> survivors = SurvivorsOf(job);
  const std::optional<std::string> node = NodeForRescuer(job);
  if (!node) return GiveUp(transition, job, "no worker that held them is left");
  if (std::ranges::any_of(survivors, [&](ProcessId id) { return job.processes.at(id).resetting; }))
    return;
  Enter(transition, job, Rescue::Stage::kSaving);
  transition.Launch(job, std::string(kDriverRole), 0, 1, job.submission.recovery().rescuer(),
                    {.node = *node});
}

void WatchRescuer(Transition& transition, JobRecord& job) {
  const ProcessRecord& rescuer = job.processes.at(job.rescue.rescuer);
  if (!IsAlive(rescuer)) return GiveUp(transition, job, "the process that was saving them is gone");
  // If the job failed because of its storage, the rescue does not wait the full I/O timeout again.
  const bool storage_failed = job.error && job.error->kind() == v1::Error::STORAGE_FAILED;
  const absl::Duration timeout =
      storage_failed ? std::min(job.timeouts.progress, job.timeouts.io) : job.timeouts.io;
  bool advances = false;
  for (const auto& [id, process] : job.processes) {
    if (!IsAlive(process) || process.dismissed) continue;
    if (absl::Milliseconds(std::max(process.vitals.silent_ms(), process.vitals.stopped_ms())) >=
        job.timeouts.frozen)
      return GiveUp(transition, job,
                    absl::StrCat(Subject({&process}), " ", DescribeActivity(process)));
    advances |= TimeSinceProgress(process) < timeout;
  }
  if (!advances) GiveUp(transition, job, "saving them has not advanced for " + Rounded(timeout));
}

}  // namespace

bool BeginRescue(Transition& transition, JobRecord& job, const std::set<ProcessId>& culprits) {
  const wire::Submission::Recovery& rules = job.submission.recovery();
  // The driver begins a step before it reports the one before, whose snapshot may be complete.
  if (rules.rescuer().empty() || (job.finished_steps == 0 && job.phase.step() < 2) ||
      !(rules.rescues_after_errors() || job.winding_down))
    return false;
  if (job.error && job.error->evidence().fields().contains(kLostFolderEvidence)) {
    AddNote(job, absl::StrCat(kStepsAreLost, "the job no longer has its run folder"));
    return false;
  }
  const v1::Error::Kind kind = job.error ? job.error->kind() : v1::Error::KIND_UNSPECIFIED;
  // After these kinds of error the culprits cannot be used. After any other kind, a culprit that is
  // still alive has only failed in one call, and its state is intact.
  const bool culprits_are_lost =
      kind == v1::Error::WORKER_FROZEN || kind == v1::Error::WORKER_HUNG ||
      kind == v1::Error::DEVICE_ERROR || kind == v1::Error::SILENT_CORRUPTION;
  bool may_linger = !culprits.empty() && job.recovery.stage == Recovery::Stage::kNone;
  for (const ProcessId id : culprits) {
    if (culprits_are_lost) transition.Dismiss(job, job.processes.at(id));
    may_linger = may_linger && !HoldsState(job, job.processes.at(id));
  }
  if (!NodeForRescuer(job)) return false;
  Enter(transition, job, Rescue::Stage::kLingering);
  if (!may_linger) ResetSurvivors(transition, job);
  return true;
}

void ContinueRescue(Transition& transition, JobRecord& job) {
  if (job.rescue.stage == Rescue::Stage::kLingering && !MayLinger(job))
    ResetSurvivors(transition, job);
  if (job.rescue.stage == Rescue::Stage::kResetting) return AwaitResets(transition, job);
  if (job.rescue.stage == Rescue::Stage::kSaving) WatchRescuer(transition, job);
}

void HandleRescueReport(Transition& transition, JobRecord& job, ProcessRecord& process,
                        const wire::Report& report) {
  if (report.has_reset_for() && report.reset_for() == job.recovery.attempt)
    process.resetting = false;
  const bool lingers = job.rescue.stage == Rescue::Stage::kLingering;
  if (process.id != (lingers ? job.driver : job.rescue.rescuer)) return;
  if (report.has_note()) AddNote(job, report.note());
  if (lingers) {
    if (report.has_phase()) job.phase = report.phase();
  } else if (report.request().has_spawn_gang()) {
    AnnounceGang(transition, job, process.id,
                 {.processes = SurvivorsOf(job), .device = {}, .request = report.request().id()});
  } else if (report.request().has_locate()) {
    Locate(transition, job, process.id, report.request().id());
  } else if (report.has_fault()) {
    GiveUp(transition, job, report.fault().message());
  } else if (report.has_succeeded()) {
    job.resumable = job.state == JobState::kCancelled;
    transition.StopProcesses(job);
  }
}

void StopWithRescue(Transition& transition, JobRecord& job) {
  job.resumable = job.finished_steps == 0;
  transition.EndJob(job, JobState::kCancelled, [&] {
    if (BeginRescue(transition, job, {})) return true;
    if (!job.resumable) GiveUp(transition, job, "no worker that held them is left");
    return false;
  });
}

void ForceSlowWindDown(Transition& transition, JobRecord& job) {
  if (job.winding_down && transition.now() - job.winding_down_since >= kAbandonPhaseAfter &&
      std::ranges::count(job.submission.recovery().abandonable_phases(), job.phase.name()) > 0)
    StopWithRescue(transition, job);
}

}  // namespace rankherd
