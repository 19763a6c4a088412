#include "worker/trained/survivor_actor.h"

#include <any>
#include <numeric>

#include "absl/time/clock.h"
#include "rankherd/progress.h"
#include "runtime/agent_link.h"
#include "runtime/exception.h"
#include "storage/checkpoint_writer.h"

namespace rankherd {

absl::StatusOr<std::unique_ptr<SurvivorActor>> SurvivorActor::Create(
    ActorContext& context, const wire::Nothing& /*config*/) {
  auto actor = std::make_unique<SurvivorActor>();
  if (const std::any inherited = context.inheritance(); inherited.has_value()) {
    actor->state_ = std::any_cast<std::shared_ptr<TrainedState>>(inherited);
    // A save copies the state anew, as it does not check a snapshot that has lain in memory.
    actor->state_->snapshotter().DropCopy();
  }
  return actor;
}

absl::StatusOr<wire::SurvivorState> SurvivorActor::Describe(const wire::Nothing& /*request*/) {
  wire::SurvivorState survivor;
  if (state_ == nullptr) return survivor;
  const WeightLayout& layout = *state_->master().layout;
  const Partition& partition = layout.partition;
  // A state that is corrupt, or whose device has failed, is described as having no version.
  const absl::Status failure = Catch([&] { state_->Verify().IgnoreError(); });
  *survivor.mutable_held() = state_->Describe();
  if (!failure.ok()) survivor.mutable_held()->set_weight_version(-1);
  survivor.set_node(AgentLink::Current()->assignment().node());
  survivor.set_unchanged(!state_->changed());
  survivor.set_rank(layout.rank);
  survivor.set_ranks(partition.ranks());
  survivor.set_stage_ranks(partition.stage_ranks());
  survivor.set_period(partition.divided ? partition.stage_ranks()
                                        : std::lcm(partition.tp, partition.expert_ways()));
  return survivor;
}

absl::StatusOr<wire::SharesReply> SurvivorActor::Save(const wire::SharesRequest& request) {
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "writing " + request.folder());
  wire::SharesReply reply;
  for (const wire::StoredShard& shard : request.shards()) {
    RH_ASSIGN(*reply.add_files(),
              WriteStoredShard(state_->master().layout->config, shard, request.folder()));
    reply.set_optimizer_steps(shard.label().optimizer_steps());
  }
  for (const int rank : request.ranks()) {
    reply.set_optimizer_steps(
        state_->Save(request.folder(), request.prefix(), rank).optimizer_steps());
    wire::SaveProgress progress;
    while (progress.outcome_case() == wire::SaveProgress::OUTCOME_NOT_SET) {
      absl::SleepFor(absl::Milliseconds(5));
      const int64_t before = std::exchange(progress, state_->SaveProgress()).written_bytes();
      if (progress.written_bytes() != before) ReportProgress();
    }
    if (progress.has_non_finite())
      return absl::OutOfRangeError(progress.non_finite() + " is not finite");
    if (progress.has_failure()) return absl::InternalError(progress.failure());
    *reply.add_files() = progress.file();
  }
  return reply;
}

}  // namespace rankherd
