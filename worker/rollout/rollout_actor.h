// One rank that generates with the policy's weights. actors/rollout.h has its contract.
#pragma once

#include <memory>
#include <optional>

#include "rankherd/actor.h"
#include "rankherd/wire/rollout.pb.h"
#include "runtime/trace.h"
#include "worker/memory/offloaded_weights.h"
#include "worker/parallel/device_mesh.h"
#include "worker/parallel/weight_sync.h"
#include "worker/rollout/generator.h"

namespace rankherd {

class RolloutActor final : public Actor {
 public:
  static absl::StatusOr<std::unique_ptr<RolloutActor>> Create(ActorContext& context,
                                                              const wire::RolloutConfig& config);

  absl::StatusOr<wire::MemoryUse> LoadWeights(const wire::WeightVersion& wanted);
  absl::StatusOr<wire::GenerateReply> Generate(const wire::GenerateRequest& request);

  absl::StatusOr<wire::Trace> Trace(const wire::TraceRequest& request) {
    return SwitchTrace(request.record());
  }

 private:
  ActorContext* context_ = nullptr;
  DeviceMesh mesh_;
  GenerateOptions options_;
  // Null unless the policy is in the same worker.
  std::shared_ptr<OffloadedWeights> policy_weights_;
  // These two are absent where it computes with the policy's own memory.
  std::shared_ptr<OffloadedWeights> received_;
  std::optional<WeightSync> sync_;
  // `received_`, or else the policy's.
  std::shared_ptr<OffloadedWeights> weights_;
};

}  // namespace rankherd
