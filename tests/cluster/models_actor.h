// Hosts the product's own model actors, and replaces them on request.
#pragma once

#include <memory>

#include "worker/frozen/frozen_actor.h"
#include "worker/rollout/rollout_actor.h"
#include "worker/trained/trained_actor.h"

namespace rankherd {

class ModelsActor final : public Actor, public WeightSource {
 public:
  static absl::StatusOr<std::unique_ptr<ModelsActor>> Create(ActorContext& context,
                                                             const wire::Nothing& /*config*/) {
    return std::make_unique<ModelsActor>(context);
  }

  explicit ModelsActor(ActorContext& context) : context_(context) {}

  absl::StatusOr<wire::Nothing> Stop(const wire::Nothing& nothing) {
    rollout_.reset();
    reference_.reset();
    policy_.reset();
    return nothing;
  }

  absl::StatusOr<wire::Nothing> StartPolicy(const wire::TrainedConfig& config) {
    return Start(policy_, config);
  }
  absl::StatusOr<wire::Nothing> StartReference(const wire::FrozenConfig& config) {
    return Start(reference_, config);
  }
  absl::StatusOr<wire::Nothing> StartRollout(const wire::RolloutConfig& config) {
    return Start(rollout_, config);
  }

  auto Backward(const wire::BackwardRequest& request) { return policy_->Backward(request); }
  auto Scale(const wire::ScaleRequest& request) { return policy_->Scale(request); }
  auto Update(const wire::UpdateRequest& request) { return policy_->Update(request); }
  auto Export(const wire::ExportRequest& request) { return policy_->Export(request); }
  auto LogProbs(const wire::LogProbsRequest& request) { return reference_->LogProbs(request); }
  auto Sync(const wire::WeightVersion& version) { return rollout_->LoadWeights(version); }
  auto Step(const wire::StepRequest& request) { return rollout_->Step(request); }
  auto Release(const wire::Nothing& nothing) { return rollout_->Release(nothing); }

  std::shared_ptr<OffloadedWeights> SharedWeights() const override {
    return policy_->SharedWeights();
  }

 private:
  template <class Class, class Config>
  absl::StatusOr<wire::Nothing> Start(std::unique_ptr<Class>& actor, const Config& config) {
    RH_ASSIGN(actor, Class::Create(context_, config));
    return wire::Nothing();
  }

  ActorContext& context_;
  std::unique_ptr<TrainedActor> policy_;
  std::unique_ptr<FrozenActor> reference_;
  std::unique_ptr<RolloutActor> rollout_;
};

}  // namespace rankherd
