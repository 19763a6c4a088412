// TrainedActor is one rank of the model that is being trained. actors/trained_model.h has its
// contract.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>

#include "rankherd/actor.h"
#include "runtime/trace.h"
#include "worker/parallel/gradient_sum.h"
#include "worker/parallel/weight_sync.h"
#include "worker/trained/trained_state.h"

namespace rankherd {

class TrainedActor final : public Actor, public WeightSource {
 public:
  static absl::StatusOr<std::unique_ptr<TrainedActor>> Create(ActorContext& context,
                                                              const wire::TrainedConfig& config);

  static absl::StatusOr<std::unique_ptr<TrainedActor>> CreateWith(
      std::shared_ptr<PagePinner> pinner, ActorContext& context, const wire::TrainedConfig& config);

  absl::StatusOr<wire::LogProbs> LogProbs(const wire::LogProbsRequest& request);
  absl::StatusOr<wire::BackwardReply> Backward(const wire::BackwardRequest& request);
  absl::StatusOr<wire::Nothing> Scale(const wire::ScaleRequest& request);
  absl::StatusOr<wire::UpdateReply> Update(const wire::UpdateRequest& target);
  absl::StatusOr<wire::MemoryUse> SendWeights(const wire::WeightVersion& wanted);
  absl::StatusOr<wire::ExportReply> Export(const wire::ExportRequest& request);

  absl::StatusOr<wire::SaveStarted> Save(const wire::SaveRequest& request);
  absl::StatusOr<wire::SaveProgress> SaveProgress(const wire::Nothing& request);
  absl::StatusOr<wire::VerifyReply> Verify(const wire::VerifyRequest& request);
  absl::StatusOr<wire::RestoreReply> Restore(const wire::RestoreRequest& request);

  void Commit(const wire::CommitRequest& request, const Responder<wire::CommitReply>& responder);
  absl::StatusOr<wire::HeldState> Held(const wire::Nothing& request);

  absl::StatusOr<wire::Trace> Trace(const wire::TraceRequest& request) {
    return SwitchTrace(request.record());
  }

  std::shared_ptr<OffloadedWeights> SharedWeights() const override { return state_->compute(); }
  std::any Bequeath() override;

 private:
  TrainedActor(const wire::TrainedConfig& config, std::filesystem::path folder, DeviceMesh mesh,
               std::shared_ptr<TrainedState> state);

  const bool recompute_;
  const bool offload_;
  const double lr_;
  const std::filesystem::path folder_;
  // The part of a snapshot's label that is the same in every step.
  wire::ShardLabel label_;
  const DeviceMesh mesh_;
  const std::shared_ptr<TrainedState> state_;
  GradientSum gradients_;
  // Whether `gradients_` is complete, and was computed with the current weights.
  bool has_gradient_ = false;

  wire::UpdateReply last_update_;
  // The weight sync is present only if the rollout runs in separate workers.
  std::optional<WeightSync> sync_;
};

}  // namespace rankherd
