// This file computes attention over a packed micro-batch. A token attends to all of its segment's
// parent (the shared prompt), and causally to its own segment.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "batch/batch_share.h"
#include "worker/layers/attention_kernel.h"
#include "worker/ops/heads.h"
#include "worker/parallel/process_group.h"

namespace rankherd {

// PackedAttention is built once for a rank's share of a micro-batch, and then serves every layer.
// It is differentiable.
//
// Zigzag context parallelism cuts each segment into chunks, which are called runs here. A first
// kernel call attends causally within each run. Each pass of the share then attends to more keys:
// the segment's earlier runs, or its parent. The results are merged by log-sum-exp. Keys and values
// are all-gathered from the context-parallel ranks. Backward gathers them again, so a rank stores
// only its own.
//
// A sliding window cuts across those passes. So in a windowed layer, each run is one problem with a
// copy of the keys that its window reaches, wherever those come from.
class PackedAttention {
 public:
  PackedAttention(const BatchShare& share, ProcessGroup context, at::Device device,
                  std::optional<int64_t> window = {});

  // Returns the attention output. This object must outlive the result's autograd graph.
  at::Tensor operator()(const std::string& layer, const ProjectedHeads& heads,
                        bool has_window = false) const;

 private:
  struct Pass {
    at::Tensor queries;
    at::Tensor keys;
    AttentionKernel kernel;
  };

  AttentionOutput Forward(const std::string& label, const RotatedHeads& heads) const;
  // Returns the gradients, in which a KV head's may be split over its query heads.
  AttentionInputs Backward(const std::string& label, const RotatedHeads& heads,
                           const AttentionOutput& attended, const at::Tensor& gradient) const;

  // Returns the inputs of `pass`, which has all of this rank's queries.
  AttentionInputs InputsOf(const Pass& pass, const std::string& label,
                           const RotatedHeads& heads) const;
  AttentionInputs BackwardInWindow(const Pass& pass, const std::string& label,
                                   const RotatedHeads& heads, const AttentionOutput& attended,
                                   const at::Tensor& gradient) const;

  const ProcessGroup context_;
  const AttentionKernel within_runs_;
  std::vector<Pass> passes_;
  // This is unset if no sequence is longer than the window.
  std::optional<Pass> windowed_;
};

}  // namespace rankherd
