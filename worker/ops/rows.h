// This file gathers, scatters and sums rows of tensors. Nothing here is differentiable.
#pragma once

#include <vector>

#include "collectives/torch.h"

namespace rankherd {

inline at::Tensor EmptyAs(const at::Tensor& x) { return at::empty(x.sizes(), x.options()); }

// Makes the last axis contiguous. The kernels need that, and autograd may pass a gradient with any
// strides.
inline at::Tensor WithDenseRows(const at::Tensor& x) {
  return x.stride(-1) == 1 ? x : x.contiguous();
}

// Adds the sum of the rows of `terms`, [rows, width], to `sum`, which is [width] in fp32.
void AddColumnSums(const at::Tensor& sum, const at::Tensor& terms);

struct RowGather {
  // This is [rows, heads, dim], or a log-sum-exp, [rows, heads]. The result for a log-sum-exp is
  // stored head by head, as FlashAttention reads it.
  at::Tensor from;
  // The rows to take. If this is undefined, all are taken.
  at::Tensor rows;
  // The number of times that each head is repeated in the result.
  int64_t repeats = 1;
};

struct RowScatter {
  at::Tensor to;
  // The row of `to` for each row of `from`. No row may be listed twice.
  at::Tensor rows;
  at::Tensor from;
};

// Each of these takes up to eight tensors, and is one kernel on a GPU.
std::vector<at::Tensor> GatherRows(const std::vector<RowGather>& gathers);
void AddToRows(const std::vector<RowScatter>& scatters);

}  // namespace rankherd
