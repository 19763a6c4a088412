// RolloutActor is one rank that generates with the policy's weights. actors/rollout.h has its
// contract.
#pragma once

#include <memory>
#include <optional>

#include "rankherd/actor.h"
#include "rankherd/wire/rollout.pb.h"
#include "runtime/trace.h"
#include "worker/memory/offloaded_weights.h"
#include "worker/parallel/device_mesh.h"
#include "worker/parallel/weight_sync.h"
#include "worker/rollout/engine.h"

namespace rankherd {

class RolloutActor final : public Actor {
 public:
  static absl::StatusOr<std::unique_ptr<RolloutActor>> Create(ActorContext& context,
                                                              const wire::RolloutConfig& config);

  absl::StatusOr<wire::MemoryUse> LoadWeights(const wire::WeightVersion& wanted);
  absl::StatusOr<wire::StepReply> Step(const wire::StepRequest& request);
  absl::StatusOr<wire::Nothing> Release(const wire::Nothing& nothing);
  absl::StatusOr<wire::Nothing> Check(const wire::Nothing& nothing);

  std::any Bequeath() override { return received_; }

  absl::StatusOr<wire::Trace> Trace(const wire::TraceRequest& request) {
    return SwitchTrace(request.record());
  }

 private:
  DeviceMesh mesh_;
  // The policy's weights, or null if the policy is not colocated in this worker.
  std::shared_ptr<OffloadedWeights> policy_weights_;
  // The rollout's own copy of the weights, and the weight sync that fills it, unless it comes from
  // files. Both are absent if the rollout uses the colocated policy's weights directly.
  std::shared_ptr<OffloadedWeights> received_;
  std::optional<WeightSync> sync_;
  // Whether `received_` has been used since its checksums were last compared.
  bool is_unchecked_ = false;
  // The weights to generate with: `received_` if that exists, and otherwise `policy_weights_`.
  std::shared_ptr<OffloadedWeights> weights_;
  // This keeps offloaded weights on the device from the first Step() until Release().
  std::unique_ptr<OffloadedWeights::Lease> lease_;
  std::unique_ptr<Engine> engine_;
};

}  // namespace rankherd
