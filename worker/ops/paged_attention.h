// This file computes paged attention for decoding: one new token per sequence attends to that
// sequence's pages of the KV cache.
#pragma once

#include "collectives/torch.h"

namespace rankherd {

// A PageTable is what vLLM calls a block table. Both tensors are [rows, width] in int32. Row r
// attends to the first lengths[r][i] tokens of the page pages[r][i], and must attend to at least
// one token in all. Rows may share pages. A padding entry is any valid page with a length of 0.
struct PageTable {
  at::Tensor pages;
  at::Tensor lengths;
};

// Returns the attention output, with the shape of `query`. The CPU kernel and CUDA's FlashAttention
// (bf16 only) read the cache in place, and any other case copies the pages first. Slots beyond a
// page's length may hold any bits, including NaN.
// query: [rows, heads, dim]; keys, values: [kv_heads, all pages, page tokens, dim]
at::Tensor AttendToPages(const at::Tensor& query, const at::Tensor& keys, const at::Tensor& values,
                         const PageTable& table);

}  // namespace rankherd
