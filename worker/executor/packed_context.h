// PackedContext relates the tokens of one rank's share of a packed micro-batch, in every layer.
#pragma once

#include <memory>
#include <vector>

#include "worker/layers/packed_attention.h"
#include "worker/layers/packed_recurrence.h"
#include "worker/layers/sublayer.h"

namespace rankherd {

// It must outlive the autograd graphs of the layers that have used it.
class PackedContext final : public PassContext {
 public:
  // `share` is this rank's share of `batch`. This throws if the batch's routing does not suit the
  // model.
  PackedContext(const Weights& weights, const DeviceMesh& mesh, const wire::MicroBatch& batch,
                const BatchShare& share);

  const Rotation& RotationOf(size_t rope) const override { return rotations_[rope]; }
  at::Tensor Attend(const BlockLayout& block, const AttentionSpec& spec,
                    const ProjectedHeads& heads) const override;
  at::Tensor Recur(const BlockLayout& block, const DeltaInputs& inputs) const override;
  at::Tensor ExpertsToReplay(const BlockLayout& block) const override;

 private:
  const ModelConfig& config_;
  const PackedAttention attention_;
  // This is null if the model has no recurrent layer.
  std::unique_ptr<const PackedRecurrence> recurrence_;
  std::vector<Rotation> rotations_;
  // With routing replay, this is [tokens, MoE layers, choices] in int16.
  at::Tensor routing_;
};

}  // namespace rankherd
