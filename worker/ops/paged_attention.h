// Attention of one new token for each sequence, over that sequence's pages of a KV cache.
#pragma once

#include "collectives/torch.h"

namespace rankherd {

// Both are [rows, width], in int32. A row attends to the first `lengths` tokens of each of its
// `pages`, and to one at least. Rows may share pages. Padding is any page, with a length of 0.
struct PageTable {
  at::Tensor pages;
  at::Tensor lengths;
};

// The CPU's kernel and CUDA's flash attention, which is for bf16, read the cache in place. Anything
// else works on a copy of the pages. Tokens that do not count may hold any bits.
// query: [rows, heads, dim]; keys, values: [kv_heads, all pages, page tokens, dim]
at::Tensor AttendToPages(const at::Tensor& query, const at::Tensor& keys, const at::Tensor& values,
                         const PageTable& table);

}  // namespace rankherd
