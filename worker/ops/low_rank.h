// This file computes a LoRA adapter's part of a linear layer.
#pragma once

#include <span>
#include <utility>

#include "collectives/torch.h"

namespace rankherd {

// An Adapter adds scale * B * A to a weight. A fused weight has one pair of factors for each range
// of its outputs that is adapted, and the factors of all ranges are stacked along their rows.
struct Adapter {
  bool defined() const { return a.defined(); }

  // Adds the adapter's output to `product`, and returns the [tokens, ranges * rank] activations
  // that Backward() needs. It is not differentiable.
  at::Tensor AddTo(const at::Tensor& product, const at::Tensor& x) const;
  // Adds to `x_gradient`, and to the factors' grad(), which must be fp32.
  void Backward(const at::Tensor& gradient, const at::Tensor& x, const at::Tensor& activations,
                const at::Tensor& x_gradient) const;

  at::Tensor a = {};  // [ranges * rank, in]
  at::Tensor b = {};  // [rows of all ranges, rank]
  // The first output and the number of outputs of each range.
  std::span<const std::pair<int64_t, int64_t>> outputs = {};
  double scale = 1;
};

}  // namespace rankherd
