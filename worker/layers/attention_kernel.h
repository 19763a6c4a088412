// This file computes attention over a batch of variable-length sequences (varlen attention) with
// each device's fused kernel. The score matrix is never materialized.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "collectives/torch.h"
#include "worker/ops/attention.h"

namespace rankherd {

// AttentionKernel runs CUDA's FlashAttention if SuitsCudaFlash() allows it. Otherwise it runs
// CUDA's memory-efficient attention, or on the CPU rankherd's own kernel or PyTorch's flash
// attention.
class AttentionKernel {
 public:
  // The bounds divide the inputs into independent attention problems, as FlashAttention's
  // cu_seqlens do. Problem i has the queries [query_bounds[i], query_bounds[i + 1]), and likewise
  // for keys. No problem may be empty, and a causal problem must have as many keys as queries,
  // unless it has a `window`. Its queries are then its last keys, and each sees that many keys.
  AttentionKernel(const std::vector<int32_t>& query_bounds, const std::vector<int32_t>& key_bounds,
                  bool causal, at::Device device, std::optional<int64_t> window = {});

  AttentionOutput Forward(const AttentionInputs& inputs) const;

  // Returns the gradients of `inputs`. `attended` may be a result that was merged over more keys
  // than `inputs` has. In that case, this returns only the contribution of the keys in `inputs`.
  AttentionInputs Backward(const AttentionInputs& inputs, const AttentionOutput& attended,
                           const at::Tensor& output_gradient) const;

 private:
  // A tile is a range of consecutive problems of the same size. The kernels that have no varlen
  // form take one tile at a time as a regular batch. With a window, they need a mask, and so a long
  // problem is cut into several tiles, whose keys overlap.
  struct Tile {
    at::Tensor Queries(const at::Tensor& x) const;
    at::Tensor Keys(const at::Tensor& x) const;

    int64_t problems;
    int64_t first_query;
    int64_t queries;
    int64_t first_key;
    int64_t keys;
  };

  void AddTile(const Tile& tile);
  // Returns the additive mask of a tile whose queries are `like`, or nothing if there is no window.
  std::optional<at::Tensor> MaskOf(const Tile& tile, const at::Tensor& like) const;
  // Returns FlashAttention's arguments for the keys that a query sees before and after itself.
  std::pair<std::optional<int64_t>, std::optional<int64_t>> FlashWindow() const;
  AttentionOutput ForwardByTiles(const AttentionInputs& inputs, double scale) const;
  AttentionInputs BackwardByTiles(const AttentionInputs& inputs, const AttentionOutput& attended,
                                  const at::Tensor& output_gradient, double scale) const;

  const bool causal_;
  const std::optional<int64_t> window_;
  const std::vector<int32_t> host_query_bounds_;
  const std::vector<int32_t> host_key_bounds_;
  std::vector<Tile> tiles_;
  // These four are the arguments of CUDA's varlen FlashAttention. The maximum lengths start at 2,
  // because that kernel treats a maximum of 1 as a special case.
  at::Tensor query_bounds_;
  at::Tensor key_bounds_;
  int64_t most_queries_ = 2;
  int64_t most_keys_ = 2;
};

}  // namespace rankherd
