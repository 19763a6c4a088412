// What attention within a micro-batch and attention over a cache's pages have in common.
#pragma once

#include "collectives/torch.h"

namespace rankherd {

struct Attended {
  at::Tensor output;  // As the queries.
  // Of each query's scores, in fp32: the queries' shape without its last axis. It lets results over
  // different keys be merged.
  at::Tensor lse;
};

// CUDA's kernels want a head's size to be a multiple of this.
inline constexpr int64_t kCudaHeadMultiple = 8;

// Once its heads have such a size. query: [queries, heads, dim]
inline bool SuitsCudaFlash(const at::Tensor& query) {
  return query.is_cuda() && query.scalar_type() == at::kBFloat16 && query.size(2) <= 256;
}

}  // namespace rankherd
