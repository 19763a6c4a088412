// This file computes RMSNorm, alone or fused with the residual connection before it.
#pragma once

#include "collectives/torch.h"
#include "worker/ops/matmul.h"

namespace rankherd {

// A Residual is hidden states to which a sublayer's output has not been added yet. The next norm
// adds it in the same pass over memory.
struct Residual {
  at::Tensor Sum() const { return delta.defined() ? base + delta : base; }

  at::Tensor base;
  at::Tensor delta = {};
};

// A norm computes x / sqrt(mean(x^2) + eps) * (weight + offset). The sum in brackets is in fp32.
struct NormForm {
  double eps = 0;
  float offset = 0;
};

struct SumAndNorm {
  at::Tensor sum;
  Operand normed;
};

// These two are differentiable, and save only the norm's input for backward. As in Linear(),
// backward adds to `weight.grad()`, which must be fp32. The input is [tokens, width], and RmsNorm()
// also takes [tokens, heads, width].
Operand RmsNorm(const at::Tensor& x, const at::Tensor& weight, NormForm form);
SumAndNorm AddAndNorm(const Residual& x, const at::Tensor& weight, NormForm form);

// Returns the gradient of the norm's input `x`, plus `residual` if that is defined. It also adds to
// `weight_gradient`, if that is defined.
at::Tensor NormGradient(const at::Tensor& x, const at::Tensor& weight, NormForm form,
                        const at::Tensor& gradient, const at::Tensor& weight_gradient,
                        const at::Tensor& residual = {});

}  // namespace rankherd
