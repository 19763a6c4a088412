// This file computes attention over a packed micro-batch. A token attends to all of its segment's
// parent (the shared prompt), and causally to its own segment.
#pragma once

#include <string>
#include <vector>

#include "batch/batch_share.h"
#include "worker/layers/attention_kernel.h"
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
class PackedAttention {
 public:
  PackedAttention(const BatchShare& share, ProcessGroup context, at::Device device);

  // Returns the attention output. This object must outlive the result's autograd graph.
  at::Tensor operator()(const std::string& layer, const at::Tensor& query, const at::Tensor& key,
                        const at::Tensor& value) const;

 private:
  struct Pass {
    AttentionInputs Select(const at::Tensor& query, const at::Tensor& all_pairs) const;

    at::Tensor queries;
    at::Tensor keys;
    AttentionKernel kernel;
  };

  // `pairs` holds the keys and values, stacked as [tokens, 2, kv_heads, dim].
  AttentionOutput Forward(const std::string& label, const at::Tensor& query,
                          const at::Tensor& pairs) const;
  // Returns the gradients of `query` and `pairs`.
  std::vector<at::Tensor> Backward(const std::string& label, const at::Tensor& query,
                                   const at::Tensor& pairs, const AttentionOutput& attended,
                                   const at::Tensor& gradient) const;

  const ProcessGroup context_;
  const AttentionKernel within_runs_;
  std::vector<Pass> passes_;
};

}  // namespace rankherd
