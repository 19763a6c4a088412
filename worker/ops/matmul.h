// This file computes matmuls and linear layers, each with the fastest kernel for its shape and
// device.
#pragma once

#include <functional>

#include "collectives/torch.h"
#include "worker/ops/low_rank.h"
#include "worker/ops/pullback.h"

namespace rankherd {

// Returns left * right, and is not differentiable. Either operand may be a transposed view.
at::Tensor Matmul(const at::Tensor& left, const at::Tensor& right);
// Returns left * right in fp32. A GPU never rounds the result to the operands' dtype. The CPU has
// no such kernel, so there the result is rounded and then converted to fp32.
at::Tensor MatmulToFp32(const at::Tensor& left, const at::Tensor& right);
// Adds left * right to `sum`, which is fp32. It rounds as MatmulToFp32() does.
void AddMatmul(const at::Tensor& sum, const at::Tensor& left, const at::Tensor& right);

// An Operand is a linear layer's input, together with a way to get it again during backward.
struct Operand {
  static Operand Kept(const at::Tensor& value) {
    return {value, [kept = Detached(value)] { return kept; }};
  }

  at::Tensor value;
  // Returns `value` again, detached. If this recomputes it from tensors that backward keeps anyway,
  // `value` does not have to stay in memory.
  std::function<at::Tensor()> recompute;
};

// Computes a differentiable linear layer. Backward accumulates directly into `weight.grad()`, which
// must by then be set to an fp32 tensor, and gives autograd no gradient for the weight. The same
// holds for the bias and for the adapter's factors. A weight that does not require a gradient costs
// no matmul for one. x: [tokens, in]; weight: [out, in]; bias: [out], or undefined
at::Tensor Linear(const Operand& x, const at::Tensor& weight, const at::Tensor& bias,
                  const Adapter& adapter = {});

}  // namespace rankherd
