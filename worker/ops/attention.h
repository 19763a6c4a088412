// This file has the definitions that packed attention and paged attention share.
#pragma once

#include "collectives/torch.h"

namespace rankherd {

// The query is [queries, heads, dim], and the key and value are [keys, kv_heads, dim]. With GQA,
// `kv_heads` is less than `heads`. The same struct also holds the gradients of the three.
struct AttentionInputs {
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
};

struct AttentionOutput {
  at::Tensor output;  // The attention output, which has the shape of the queries.
  // The log-sum-exp of each query's attention scores, in fp32. It has the shape of the queries
  // without their last axis. Outputs over different sets of keys can be merged with it.
  at::Tensor lse;
};

// Merges `more`, which is the attention of the rows at `queries` over further keys, into `all` by
// log-sum-exp. It changes the tensors of `all` in place.
void MergeAttention(const AttentionOutput& all, const at::Tensor& queries,
                    const AttentionOutput& more);

// CUDA's attention kernels need the head size to be a multiple of this.
inline constexpr int64_t kCudaHeadMultiple = 8;

// Returns whether CUDA's FlashAttention can take `query`, [queries, heads, dim], provided that its
// head size is padded to a multiple of kCudaHeadMultiple.
inline bool SuitsCudaFlash(const at::Tensor& query) {
  return query.is_cuda() && query.scalar_type() == at::kBFloat16 && query.size(2) <= 256;
}

}  // namespace rankherd
