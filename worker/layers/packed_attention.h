// Attention within a micro-batch: a token sees its segment's parent, then its own segment causally.
#pragma once

#include <string>
#include <vector>

#include "batch/batch_share.h"
#include "worker/layers/attention_kernel.h"
#include "worker/parallel/process_group.h"

namespace rankherd {

// Plans once for a rank's share of a micro-batch, and serves every layer. Differentiable.
//
// Each run attends to itself, and each of the share's passes then brings in further keys. Those
// come from all context ranks. Backward gathers them again, so a rank keeps only its own.
class PackedAttention {
 public:
  PackedAttention(const BatchShare& share, ProcessGroup context, at::Device device);

  // It must outlive the result's graph.
  at::Tensor operator()(const std::string& layer, const at::Tensor& query, const at::Tensor& key,
                        const at::Tensor& value) const;

 private:
  struct Pass {
    AttentionInputs Select(const at::Tensor& query, const at::Tensor& all_pairs) const;

    at::Tensor queries;
    at::Tensor keys;
    AttentionKernel kernel;
  };

  // pairs: keys and values, as [tokens, 2, kv_heads, dim]
  Attended Forward(const std::string& label, const at::Tensor& query,
                   const at::Tensor& pairs) const;
  // The gradients of `query` and `pairs`.
  std::vector<at::Tensor> Backward(const std::string& label, const at::Tensor& query,
                                   const at::Tensor& pairs, const Attended& attended,
                                   const at::Tensor& gradient) const;

  const ProcessGroup context_;
  const AttentionKernel within_runs_;
  std::vector<Pass> passes_;
};

}  // namespace rankherd
