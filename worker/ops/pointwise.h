// The steps between a decoder's matrix products. All are differentiable, and keep for backward no
// more than their inputs.
#pragma once

#include "collectives/torch.h"
#include "worker/ops/matmul.h"

namespace rankherd {

// x: [tokens, width] or [tokens, heads, width]
Operand RmsNorm(const at::Tensor& x, const at::Tensor& weight, double eps);

// silu(gate) * up. gate_up: [tokens, 2 * width] -> [tokens, width]
Operand Swiglu(const at::Tensor& gate_up);

// An angle for each token and each pair of a head's elements. Element i pairs with i + dim / 2.
struct Rotation {
  // x: [tokens, heads, dim]
  at::Tensor Apply(const at::Tensor& x) const;

  at::Tensor cos;  // [tokens, 1, dim]
  at::Tensor sin;  // Likewise, with its first half negated.
};

}  // namespace rankherd
