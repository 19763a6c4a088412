// This file computes an attention sublayer, from its projections to its output.
#include <vector>

#include "worker/layers/sublayer.h"

namespace rankherd {
namespace {

// Applies an RMSNorm over all query heads, and another over all key heads. Tensor parallelism
// splits the heads, so the ranks add up their squares.
at::Tensor NormOverAllHeads(const AttentionSpec& spec, const Sublayer& own, const at::Tensor& qkv) {
  const int tp = own.parallel.ranks().size();
  const int64_t keys = spec.LocalKvHeads(tp) * spec.head_dim;
  std::vector<at::Tensor> parts = qkv.split_with_sizes({qkv.size(1) - 2 * keys, keys, keys}, 1);
  const std::vector wide = {parts[0].to(at::kFloat), parts[1].to(at::kFloat)};
  // All ranks have equally many heads, and each KV head has equally many copies. So the mean of the
  // ranks' means is the mean over all heads.
  const at::Tensor means = at::stack({(wide[0] * wide[0]).mean(1), (wide[1] * wide[1]).mean(1)});
  const at::Tensor scales =
      (own.parallel.SumForAll(means, own.label + ".qk_norm") / tp + own.norm().eps).rsqrt();
  for (const auto& [i, weight] : {std::pair(0, Param::kQueryNorm), {1, Param::kKeyNorm}})
    parts[i] = (wide[i] * scales[i].unsqueeze(1) * own.params[weight]).to(qkv.scalar_type());
  return at::cat(parts, 1);
}

}  // namespace

at::Tensor Forward(const AttentionSpec& spec, const Sublayer& own, const Operand& normed) {
  const int tp = own.parallel.ranks().size();
  const int64_t kv_heads = spec.LocalKvHeads(tp);
  at::Tensor qkv = own.ColumnParallel(normed, Param::kQkv, Param::kQkvBias, ".qkv");
  at::Tensor gate;
  if (spec.gated) {
    const std::vector<at::Tensor> parts =
        qkv.unflatten(1, {-1, spec.head_dim})
            .split_with_sizes({2 * spec.LocalHeads(tp), 2 * kv_heads}, 1);
    const std::vector<at::Tensor> halves = parts[0].unflatten(1, {-1, 2}).unbind(2);
    qkv = at::cat({halves[0], parts[1]}, 1).flatten(1);
    gate = halves[1].sigmoid();
  }
  if (spec.qk_norm == AttentionSpec::QkNorm::kAllHeads) qkv = NormOverAllHeads(spec, own, qkv);

  ProjectedHeads heads = {qkv.unflatten(1, {-1, spec.head_dim}), kv_heads,
                          own.context.RotationOf(spec.rope)};
  if (spec.qk_norm == AttentionSpec::QkNorm::kEachHead) {
    heads.query_norm = own.params[Param::kQueryNorm];
    heads.key_norm = own.params[Param::kKeyNorm];
    heads.norm = own.norm();
  }
  at::Tensor attended = own.context.Attend(own.block, spec, heads);
  if (spec.gated) attended = attended * gate;
  return own.RowParallel(Operand::Kept(attended.flatten(1)), Param::kAttentionOutput,
                         Param::kAttentionOutputBias, ".output");
}

}  // namespace rankherd
