// Matrix products, each by the fastest way for its shape and its device.
#pragma once

#include <functional>
#include <vector>

#include "collectives/torch.h"
#include "worker/ops/pullback.h"

namespace rankherd {

// Not differentiable. Either factor may be a transposed view.
at::Tensor Matmul(const at::Tensor& left, const at::Tensor& right);
// The same with an fp32 result, which a GPU never rounds to the factors' type. A CPU has no such
// product, and widens the rounded one.
at::Tensor MatmulToFp32(const at::Tensor& left, const at::Tensor& right);
// Adds such a product to `sum`, which is fp32.
void AddMatmul(const at::Tensor& sum, const at::Tensor& left, const at::Tensor& right);

// A linear layer's input, which backward needs once more.
struct Operand {
  static Operand Kept(const at::Tensor& value) {
    return {value, [kept = Detached(value)] { return kept; }};
  }

  at::Tensor value;
  // Returns it, detached. Making it anew from what is kept anyway saves its memory.
  std::function<at::Tensor()> again;
};

// Differentiable. Backward adds to `weight.grad()` itself, which must be set by then, in fp32, and
// gives autograd no gradient for the weight.
// x: [tokens, in]; weight: [out, in]; bias: [out], or undefined
at::Tensor Linear(const Operand& x, const at::Tensor& weight, const at::Tensor& bias);

// The same with a matrix for each run of rows, and no bias. A run may be empty.
// runs: their lengths; weights: [runs * out, in]
at::Tensor GroupedLinear(const Operand& x, const at::Tensor& weights,
                         const std::vector<int64_t>& runs);

}  // namespace rankherd
