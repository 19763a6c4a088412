// This file computes paged attention for decoding: one new token per sequence attends to that
// sequence's pages of the KV cache.
#pragma once

#include <optional>

#include "worker/ops/heads.h"

namespace rankherd {

// A PageTable is what vLLM calls a block table. Both tensors are [rows, width] in int32. Row r
// attends to the first lengths[r][i] tokens of the page pages[r][i], and must attend to at least
// one token in all. Rows may share pages. A padding entry is any valid page with a length of 0.
struct PageTable {
  at::Tensor pages;
  at::Tensor lengths;
};

// PagedAttention is built once for a pass, and then serves every layer.
//
// The CPU kernel and CUDA's FlashAttention (bf16 only) read the cache in place, and any other case
// copies the pages first. On a GPU, each page is a separate attention problem, and a second kernel
// merges a row's results, as Flash-Decoding does. Slots that a row does not attend to may hold any
// bits, including NaN.
class PagedAttention {
 public:
  // `group` is the number of query heads for each KV head. With a sliding `window`, a row attends
  // only to that many of its last tokens.
  PagedAttention(const PageTable& table, int64_t page_tokens, int64_t group,
                 std::optional<int64_t> window = {});

  // Returns the attention output, with the shape of `query`, [rows, heads, dim].
  at::Tensor Attend(const at::Tensor& query, const CachedLayer& cache) const;
  // Rotates `heads`, stores their keys and values at `slots`, and attends.
  at::Tensor StoreAndAttend(const ProjectedHeads& heads, const CachedLayer& cache,
                            const at::Tensor& slots) const;

 private:
  at::Tensor AttendOnCpu(const at::Tensor& query, const CachedLayer& cache) const;
  // These three take QueriesForPages() of consecutive rows, whose entries start at `first`.
  at::Tensor AttendAndMerge(const at::Tensor& queries, const CachedLayer& cache,
                            int64_t first) const;
  AttentionOutput AttendEachByFlash(const at::Tensor& queries, const CachedLayer& cache,
                                    int64_t first) const;
  AttentionOutput AttendEachByCopy(const at::Tensor& queries, const CachedLayer& cache,
                                   int64_t first) const;

  const int64_t width_;
  const int64_t page_tokens_;
  const int64_t group_;
  // The number of slots and the first slot of each entry of the table. `starts_` has one more
  // element, because FlashAttention takes it as the bounds of its problems' keys.
  at::Tensor lengths_;
  at::Tensor starts_;
  at::Tensor query_bounds_;
};

}  // namespace rankherd
