// WeightSync sends the policy's weights to a rollout that has a different parallel layout, or that
// runs in other workers.
#pragma once

#include "absl/status/status.h"
#include "worker/memory/weights.h"
#include "worker/parallel/resharder.h"

namespace rankherd {

// Every member of the sync group creates a WeightSync. A colocated rollout both sends and receives.
class WeightSync {
 public:
  WeightSync(ActorContext& context, const wire::WeightSync& description, const ModelConfig& config,
             at::TensorOptions options);

  // Transfers the weights, and verifies their checksum. `from` is null on a member that only
  // receives, and `to` is null on one that only sends. After an error, `to` must not be used.
  absl::Status Run(const Weights* from, Weights* to) const;

  const ProcessGroup& group() const { return group_; }

 private:
  const ProcessGroup group_;
  const Resharder resharder_;
};

}  // namespace rankherd
