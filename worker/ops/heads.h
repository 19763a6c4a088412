// This file turns the QKV projection's output into the inputs of attention. On a GPU, one kernel
// applies the QK norm and RoPE, and stores the keys and values in the KV cache.
#pragma once

#include "worker/ops/attention.h"
#include "worker/ops/norm.h"
#include "worker/ops/pointwise.h"

namespace rankherd {

// A CachedLayer is one layer's part of the KV cache. Both tensors are [kv_heads, slots, dim].
struct CachedLayer {
  at::Tensor keys;
  at::Tensor values;
};

struct RotatedHeads {
  AttentionInputs Unpaired() const { return {query, pairs.select(1, 0), pairs.select(1, 1)}; }

  at::Tensor query;
  // The keys and values, stacked as [tokens, 2, kv_heads, dim].
  at::Tensor pairs;
};

// Returns `query` as paged FlashAttention reads it. Each token's queries are repeated `copies`
// times, and the heads of a GQA group become rows: [tokens * copies * group, kv_heads, dim].
at::Tensor QueriesForPages(const at::Tensor& query, int64_t kv_heads, int64_t copies);

// The results of these methods are not differentiable. A caller that needs gradients attaches
// Backward() to its own result.
struct ProjectedHeads {
  RotatedHeads Rotate() const { return RotateAndStore({}, {}); }
  // Also writes each token's key and value to the place in `cache` that `slots` gives for it.
  RotatedHeads RotateAndStore(const CachedLayer& cache, const at::Tensor& slots) const;
  // Does the same, and returns only QueriesForPages().
  at::Tensor RotateForPages(const CachedLayer& cache, const at::Tensor& slots,
                            int64_t copies) const;

  // Returns a copy that holds only what Backward() needs.
  ProjectedHeads ForBackward() const;
  // Returns the gradient of `qkv`, and adds to the grad() of the norms' weights. The gradient of a
  // key or value may be split over several consecutive heads.
  at::Tensor Backward(const AttentionInputs& gradients) const;

  at::Tensor qkv;  // [tokens, heads + 2 * kv_heads, dim]
  int64_t kv_heads;
  Rotation rotation;
  // These weights are undefined for a model without a QK norm.
  at::Tensor query_norm = {};
  at::Tensor key_norm = {};
  NormForm norm = {};
};

}  // namespace rankherd
