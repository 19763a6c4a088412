// This file has SwiGLU, GeGLU and RoPE. All are differentiable, and save only their inputs for
// backward.
#pragma once

#include "collectives/torch.h"
#include "worker/ops/matmul.h"

namespace rankherd {

// These return silu(gate) * up, and gelu(gate) * up with the tanh approximation.
// [tokens, 2 * width] -> [tokens, width]
Operand Swiglu(const at::Tensor& gate_up);
Operand Geglu(const at::Tensor& gate_up);
// Returns the gradient of `gate_up`, given that of the result.
at::Tensor GluGradient(const at::Tensor& gate_up, const at::Tensor& gradient, bool is_gelu);

// A Rotation holds RoPE's angle for each token and each pair of a head's elements. Only the first
// `rotated` elements turn, and element i pairs with element i + rotated / 2, as in transformers'
// rotate_half.
struct Rotation {
  // Rotates `x`, which is [tokens, heads, dim].
  at::Tensor Apply(const at::Tensor& x) const;
  // Returns the gradient of `x`, given that of Apply()'s result.
  at::Tensor Undo(const at::Tensor& gradient) const;

  at::Tensor cos;  // [tokens, 1, rotated]
  at::Tensor sin;  // [tokens, 1, rotated], with the first half negated
};

}  // namespace rankherd
