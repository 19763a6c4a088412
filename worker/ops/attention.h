// This file has the definitions that packed attention and paged attention share.
#pragma once

#include "collectives/torch.h"

namespace rankherd {

struct AttentionOutput {
  at::Tensor output;  // The attention output, which has the shape of the queries.
  // The log-sum-exp of each query's attention scores, in fp32. It has the shape of the queries
  // without their last axis. Outputs over different sets of keys can be merged with it.
  at::Tensor lse;
};

// CUDA's attention kernels need the head size to be a multiple of this.
inline constexpr int64_t kCudaHeadMultiple = 8;

// Returns whether CUDA's FlashAttention can take `query`, [queries, heads, dim], provided that its
// head size is padded to a multiple of kCudaHeadMultiple.
inline bool SuitsCudaFlash(const at::Tensor& query) {
  return query.is_cuda() && query.scalar_type() == at::kBFloat16 && query.size(2) <= 256;
}

}  // namespace rankherd
