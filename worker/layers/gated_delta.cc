// This file computes a gated delta net's sublayer, from its projections to its output.
#include <vector>

#include "worker/layers/sublayer.h"

namespace rankherd {

at::Tensor Forward(const GatedDeltaSpec& spec, const Sublayer& own, const Operand& normed) {
  const int64_t heads = spec.key_heads / own.parallel.ranks().size();
  const int64_t keys = heads * spec.key_dim;
  const int64_t gates = heads * spec.group();
  const int64_t values = gates * spec.value_dim;
  // Regroups the columns of `parts` by key head: [rows, heads * width] -> [rows, heads, widths].
  const auto by_head = [&](std::vector<at::Tensor> parts) {
    for (at::Tensor& part : parts) part = part.unflatten(1, {heads, -1});
    return at::cat(parts, 2);
  };

  std::vector<at::Tensor> parts =
      own.ColumnParallel(normed, Param::kQkv, Param::kQkvBias, ".qkv")
          .split_with_sizes({keys, keys, values, values, gates, gates}, 1);
  const at::Tensor output_gate = parts[3];
  parts.erase(parts.begin() + 3);
  const at::Tensor taps = own.params[Param::kConvolution].t().to(at::kFloat);
  const DeltaInputs inputs = {
      .spec = &spec,
      .tokens = by_head(parts),
      .convolution = by_head(taps.split_with_sizes({keys, keys, values}, 1)),
      .decay = own.params[Param::kDecay].view({2, heads, -1}).to(at::kFloat)};
  const at::Tensor recalled = own.context.Recur(own.block, inputs).reshape({-1, spec.value_dim});

  // Unlike the decoder's other norms, this one never has an offset.
  const at::Tensor unit = RmsNorm(recalled, own.params[Param::kGatedNorm], {own.norm().eps}).value;
  return own.RowParallel(Swiglu(at::cat({output_gate, unit.view({-1, values})}, 1)),
                         Param::kAttentionOutput, Param::kAttentionOutputBias, ".output");
}

}  // namespace rankherd
