// This file computes a gated delta net over a packed micro-batch. A segment starts from the final
// state of its parent (the shared prompt), which is computed once.
#pragma once

#include <string>

#include "batch/batch_share.h"
#include "worker/ops/delta_scan.h"
#include "worker/parallel/process_group.h"

namespace rankherd {

// PackedRecurrence is built once for a rank's share of a micro-batch, and then serves every layer.
// It is differentiable.
//
// A recurrence cannot be split along its tokens without making ranks wait for each other. So under
// context parallelism, an all-to-all gives each rank all tokens of some of the heads, as in
// DeepSpeed-Ulysses, and a second one brings the outputs back. A rank may get no head.
class PackedRecurrence {
 public:
  PackedRecurrence(const wire::MicroBatch& batch, const BatchShare& share,
                   const GatedDeltaSpec& spec, ProcessGroup context, at::Device device);

  // This object must outlive the result's autograd graph.
  at::Tensor operator()(const std::string& layer, const DeltaInputs& inputs) const;

 private:
  const ProcessGroup context_;
  const DeltaScan scan_;
};

}  // namespace rankherd
