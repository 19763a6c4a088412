// This file has the operations between a decoder's matmuls: RMSNorm, SwiGLU and RoPE. All are
// differentiable, and save only their inputs for backward.
#pragma once

#include "collectives/torch.h"
#include "worker/ops/matmul.h"

namespace rankherd {

// Normalizes the last axis of `x`, which is [tokens, width] or [tokens, heads, width].
Operand RmsNorm(const at::Tensor& x, const at::Tensor& weight, double eps);

// Returns silu(gate) * up: [tokens, 2 * width] -> [tokens, width].
Operand Swiglu(const at::Tensor& gate_up);

// A Rotation holds RoPE's angle for each token and each pair of a head's elements. Element i pairs
// with element i + dim / 2, as in transformers' rotate_half.
struct Rotation {
  // Rotates `x`, which is [tokens, heads, dim].
  at::Tensor Apply(const at::Tensor& x) const;

  at::Tensor cos;  // [tokens, 1, dim]
  at::Tensor sin;  // [tokens, 1, dim], with the first half negated
};

}  // namespace rankherd
