// Attention for many problems of different lengths, by each device's fused kernel. No score matrix
// and no mask is ever in memory.
#pragma once

#include <cstdint>
#include <vector>

#include "collectives/torch.h"
#include "worker/ops/attention.h"

namespace rankherd {

// query: [queries, heads, dim]; key, value: [keys, kv_heads, dim]. Gradients have the same form.
struct AttentionInputs {
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
};

// It runs CUDA's flash kernel where that suits, and otherwise CUDA's memory-efficient kernel or the
// CPU's own flash attention.
class AttentionKernel {
 public:
  // Problem i has queries [query_bounds[i], query_bounds[i + 1]), and likewise keys. None is empty,
  // and a causal one has as many keys as queries.
  AttentionKernel(const std::vector<int32_t>& query_bounds, const std::vector<int32_t>& key_bounds,
                  bool causal, at::Device device);

  Attended Forward(const AttentionInputs& inputs) const;

  // `attended` may be over more keys than these. The result is then these keys' term.
  AttentionInputs Backward(const AttentionInputs& inputs, const Attended& attended,
                           const at::Tensor& output_gradient) const;

 private:
  // Consecutive problems of one size, for the kernels that take only rectangles.
  struct Tile {
    at::Tensor Queries(const at::Tensor& x) const;
    at::Tensor Keys(const at::Tensor& x) const;

    int64_t problems;
    int64_t first_query;
    int64_t queries;
    int64_t first_key;
    int64_t keys;
  };

  Attended ForwardByTiles(const AttentionInputs& inputs, double scale) const;
  AttentionInputs BackwardByTiles(const AttentionInputs& inputs, const Attended& attended,
                                  const at::Tensor& output_gradient, double scale) const;

  const bool causal_;
  std::vector<Tile> tiles_;
  // For the kernel that takes all problems at once. It treats a longest of 1 as another case.
  at::Tensor query_bounds_;
  at::Tensor key_bounds_;
  int64_t most_queries_ = 2;
  int64_t most_keys_ = 2;
};

}  // namespace rankherd
