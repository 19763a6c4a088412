// Gives autograd a step that was computed outside it, such as one with a collective.
#pragma once

#include <functional>
#include <vector>

#include "collectives/torch.h"

namespace rankherd {

// Free where there is nothing to cut off, as in decoding.
inline at::Tensor Detached(const at::Tensor& x) { return x.requires_grad() ? x.detach() : x; }

// From the gradient of a result to those of its inputs.
using Pullback = std::function<std::vector<at::Tensor>(const at::Tensor&)>;

// `value`, as a function of `inputs`. Compute it from detached tensors, and let `pullback` capture
// only those and leaves. The executor keeps autograd on the calling thread, so pullbacks run in the
// reverse order of their making on every rank.
at::Tensor WithPullback(const at::Tensor& value, at::TensorList inputs, Pullback pullback);

}  // namespace rankherd
