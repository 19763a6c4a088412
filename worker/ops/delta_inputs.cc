#include "worker/ops/delta_inputs.h"

#include <cmath>
#include <vector>

#include "worker/ops/pullback.h"

namespace rankherd {
namespace {

// Autograd's own gradient of the shifted slices would fill a whole tensor for each tap.
at::Tensor CausalConvolution(const at::Tensor& windows, const at::Tensor& weights) {
  const at::Tensor x = Detached(windows);
  const at::Tensor taps = Detached(weights);
  const int64_t tokens = x.size(1) - taps.size(0) + 1;
  const at::Tensor sum = x.narrow(1, 0, tokens) * taps[0];
  for (int64_t tap = 1; tap < taps.size(0); ++tap)
    sum.addcmul_(x.narrow(1, tap, tokens), taps[tap]);
  return WithPullback(sum, {windows, weights}, [x, taps, tokens](const at::Tensor& gradient) {
    const at::Tensor of_x = at::zeros(x.sizes(), x.options());
    std::vector<at::Tensor> of_taps;
    for (int64_t tap = 0; tap < taps.size(0); ++tap) {
      of_x.narrow(1, tap, tokens).addcmul_(gradient, taps[tap]);
      of_taps.push_back((gradient * x.narrow(1, tap, tokens)).sum(at::IntArrayRef{0, 1}));
    }
    return std::vector{of_x, at::stack(of_taps)};
  });
}

at::Tensor WithLength(const at::Tensor& x, double length) {
  return x * (((x * x).sum(-1, /*keepdim=*/true) + 1e-6).rsqrt() * length);
}

}  // namespace

DeltaInputs DeltaInputs::Heads(int64_t first, int64_t end) const {
  return {spec, tokens.slice(1, first, end), convolution.slice(1, first, end),
          decay.slice(1, first, end)};
}

DeltaTerms TermsOf(const DeltaInputs& inputs, const at::Tensor& windows) {
  const GatedDeltaSpec& spec = *inputs.spec;
  const int64_t group = spec.group();
  const std::vector<at::Tensor> parts =
      windows.to(at::kFloat).split_with_sizes({inputs.convolution.size(2), 2 * group}, 3);
  const std::vector<at::Tensor> mixed =
      at::silu(CausalConvolution(parts[0], inputs.convolution))
          .split_with_sizes({spec.key_dim, spec.key_dim, group * spec.value_dim}, 3);
  const std::vector<at::Tensor> gates = parts[1].slice(1, spec.taps - 1).chunk(2, 3);
  return {.query = WithLength(mixed[0], 1 / std::sqrt(static_cast<double>(spec.key_dim))),
          .key = WithLength(mixed[1], 1),
          .value = mixed[2].unflatten(3, {group, spec.value_dim}),
          .beta = gates[0].sigmoid(),
          .log_decay = -inputs.decay[0].exp() * at::softplus(gates[1] + inputs.decay[1])};
}

}  // namespace rankherd
