// This file attaches a hand-written backward function to a value that was computed outside
// autograd, such as the result of a collective.
#pragma once

#include <functional>
#include <vector>

#include "collectives/torch.h"

namespace rankherd {

// Returns `x` detached from autograd. It costs nothing if `x` needs no gradient, as in decoding.
inline at::Tensor Detached(const at::Tensor& x) { return x.requires_grad() ? x.detach() : x; }

// Returns the fp32 buffer to which backward adds the gradient of a weight. It is undefined for a
// weight that is frozen or absent.
inline at::Tensor GradientOf(const at::Tensor& weight) {
  return weight.defined() && weight.requires_grad() ? weight.grad() : at::Tensor();
}

// A Pullback (a vector-Jacobian product) maps the gradient of a result to the gradients of its
// inputs.
using Pullback = std::function<std::vector<at::Tensor>(const at::Tensor&)>;

// Returns `value` as a differentiable function of `inputs`, with `pullback` as its backward.
// Compute `value` from detached tensors, and let `pullback` capture only detached tensors and
// leaves. The executor keeps autograd on the calling thread, so on every rank pullbacks run in the
// reverse order of their creation.
at::Tensor WithPullback(const at::Tensor& value, at::TensorList inputs, Pullback pullback);

// Does the same for several values, whose gradients `pullback` gets together.
using JointPullback = std::function<std::vector<at::Tensor>(const std::vector<at::Tensor>&)>;
std::vector<at::Tensor> WithJointPullback(std::vector<at::Tensor> values, at::TensorList inputs,
                                          JointPullback pullback);

}  // namespace rankherd
