// This file has SwiGLU and RoPE. Both are differentiable, and save only their inputs for backward.
#pragma once

#include "collectives/torch.h"
#include "worker/ops/matmul.h"

namespace rankherd {

// Returns silu(gate) * up: [tokens, 2 * width] -> [tokens, width].
Operand Swiglu(const at::Tensor& gate_up);
// Returns the gradient of `gate_up`, given that of Swiglu()'s result.
at::Tensor SwigluGradient(const at::Tensor& gate_up, const at::Tensor& gradient);

// A Rotation holds RoPE's angle for each token and each pair of a head's elements. Element i pairs
// with element i + dim / 2, as in transformers' rotate_half.
struct Rotation {
  // Rotates `x`, which is [tokens, heads, dim].
  at::Tensor Apply(const at::Tensor& x) const;
  // Returns the gradient of `x`, given that of Apply()'s result.
  at::Tensor Undo(const at::Tensor& gradient) const;

  at::Tensor cos;  // [tokens, 1, dim]
  at::Tensor sin;  // [tokens, 1, dim], with the first half negated
};

}  // namespace rankherd
