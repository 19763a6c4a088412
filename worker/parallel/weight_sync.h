// Carries the policy's weights into a rollout of another layout, or in other workers.
#pragma once

#include "absl/status/status.h"
#include "worker/memory/weights.h"
#include "worker/parallel/resharder.h"

namespace rankherd {

// Each member of the group makes one. A colocated rollout plays both parts.
class WeightSync {
 public:
  WeightSync(ActorContext& context, const wire::WeightSync& description, const ModelConfig& config,
             at::TensorOptions options);

  // Null for the part that this member does not play. An error means that `to` is not to be used.
  absl::Status Run(const Weights* from, Weights* to) const;

  const ProcessGroup& group() const { return group_; }

 private:
  const ProcessGroup group_;
  const Resharder resharder_;
};

}  // namespace rankherd
