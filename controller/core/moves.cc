// This file moves a healthy job to other slots, so that it grows back or leaves a drained node.
//
// The controller offers the move to the driver. At the end of its step, the driver makes sure that
// its state is kept, and accepts. The job is then restarted as in a recovery, but without an error.
// No slots are held for it meanwhile, so the job stays where it is if another job has taken them.
#include <algorithm>

#include "controller/core/history.h"
#include "controller/core/transition.h"

namespace rankherd {
namespace {

bool ShouldMove(const ClusterState& state, const JobRecord& job) {
  return job.state == JobState::kRunning && job.submission.recovery().movable() &&
         job.recovery.stage == Recovery::Stage::kNone && !job.recovering() && !job.winding_down &&
         job.faults.empty() && job.lost_nodes.empty() && HasBetterSeats(state, job);
}

// Returns whether the job has snapshots behind a loopback address, and may move to another machine.
bool MayLoseSnapshots(const ClusterState& state, const JobRecord& job) {
  const auto is_local = [](const auto& agent) { return IsLocalOnly(agent.second); };
  const auto is_remote = [](const auto& node) { return !IsLocalOnly(node.second.offer.host()); };
  return std::ranges::any_of(job.agents, is_local) && std::ranges::any_of(state.nodes, is_remote);
}

}  // namespace

void OfferMoves(Transition& transition) {
  for (auto& [number, job] : transition.state.jobs) {
    if (job.recovery.move_offered || !ShouldMove(transition.state, job)) continue;
    job.recovery.move_offered = true;
    wire::AgentCommand command;
    command.mutable_move()->set_driver(job.driver);
    command.mutable_move()->mutable_offer()->set_needs_checkpoint(
        MayLoseSnapshots(transition.state, job));
    transition.Command(job.placement.home_node, std::move(command));
  }
}

void HandleMoveRequest(Transition& transition, JobRecord& job, int64_t request) {
  job.recovery.move_offered = false;
  if (!ShouldMove(transition.state, job)) return transition.Respond(job, job.driver, request);
  job.recovery.moving = true;
  job.recovery.moved_after_step = std::max(job.recovery.moved_after_step, job.phase.step());
  AddNote(job, absl::StrCat("moving to other slots after step ", job.phase.step()));
  BeginClearing(transition, job);
}

}  // namespace rankherd
