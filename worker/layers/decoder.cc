#include "worker/layers/decoder.h"

#include <algorithm>
#include <optional>

namespace rankherd {

Decoder::TokenRows Decoder::RowsOf(const at::Tensor& tokens) const {
  const at::Tensor shifted = tokens - layout_.first_token();
  const at::Tensor rows = shifted.clamp(0, layout_.local.vocabulary - 1);
  return {rows, rows.ne(shifted).unsqueeze(1)};
}

at::Tensor Decoder::Embed(const BlockParams& embedding, const at::Tensor& tokens) const {
  const auto [rows, foreign] = RowsOf(tokens);
  return parallel_.Sum(embedding[Param::kEmbedding].index_select(0, rows).masked_fill_(foreign, 0),
                       "embedding");
}

void Decoder::EmbedBackward(const at::Tensor& tokens, const at::Tensor& hidden_gradient,
                            const BlockParams& gradients) const {
  const auto [rows, foreign] = RowsOf(tokens);
  const std::optional<int64_t>& padding = layout_.config.padding_token;
  const at::Tensor skipped = padding ? foreign | tokens.eq(*padding).unsqueeze(1) : foreign;
  const at::Tensor gradient = parallel_.SumBackward(hidden_gradient, "embedding");
  gradients[Param::kEmbedding].index_add_(0, rows, gradient.masked_fill(skipped, 0).to(at::kFloat));
}

SumAndNorm Decoder::Enter(const std::string& label, const Residual& hidden,
                          const at::Tensor& weight) const {
  if (!hidden.base.requires_grad() || !parallel_.SumsGradientOnEntry())
    return AddAndNorm(hidden, weight, layout_.config.norm_eps);
  // The ranks sum the norm's gradient, but each already has the residual connection's whole
  // gradient. So the two cannot be fused.
  const at::Tensor sum = hidden.Sum();
  return {sum, RmsNorm(parallel_.Enter(sum, label), weight, layout_.config.norm_eps)};
}

Residual Decoder::SelfAttention(const std::string& label, const BlockParams& layer,
                                const Residual& hidden, const Rotation& rotation,
                                Attend attend) const {
  const auto [sum, normed] = Enter(label, hidden, layer[Param::kAttentionNorm]);
  const at::Tensor qkv =
      parallel_.ColumnParallelLinear(normed, layer[Param::kQkv], layer[Param::kQkvBias],
                                     layer.AdapterOf(Param::kQkv), label + ".qkv");
  const at::Tensor attended =
      attend({qkv.unflatten(1, {-1, layout_.config.head_dim}), layout_.local.kv_heads, rotation,
              layer[Param::kQueryNorm], layer[Param::kKeyNorm], layout_.config.norm_eps});
  return {sum, parallel_.RowParallelLinear(
                   Operand::Kept(attended.flatten(1)), layer[Param::kAttentionOutput],
                   layer[Param::kAttentionOutputBias], layer.AdapterOf(Param::kAttentionOutput),
                   label + ".output")};
}

Residual Decoder::GatedMlp(const std::string& label, const BlockParams& layer,
                           const Residual& hidden) const {
  const auto [sum, normed] = Enter(label, hidden, layer[Param::kMlpNorm]);
  const at::Tensor gate_up =
      parallel_.ColumnParallelLinear(normed, layer[Param::kGateUp], layer[Param::kGateUpBias],
                                     layer.AdapterOf(Param::kGateUp), label + ".gate_up");
  return {sum,
          parallel_.RowParallelLinear(Swiglu(gate_up), layer[Param::kDown], layer[Param::kDownBias],
                                      layer.AdapterOf(Param::kDown), label + ".down")};
}

Residual Decoder::Layer(size_t block, const BlockParams& layer, const Residual& hidden,
                        const Rotation& rotation, Attend attend) const {
  const BlockLayout& own = layout_.blocks[block];
  if (own.kind == BlockLayout::Kind::kExperts) {
    const auto [sum, normed] = Enter(own.name, hidden, layer[Param::kMlpNorm]);
    return {sum, experts_(own.name, layer, normed.value)};
  }
  const Residual mixed = SelfAttention(own.name + ".attention", layer, hidden, rotation, attend);
  return own.ends_layer ? GatedMlp(own.name + ".mlp", layer, mixed) : mixed;
}

at::Tensor Decoder::Head(const BlockParams& head, const at::Tensor& hidden,
                         const at::Tensor& rows) const {
  return RmsNorm(parallel_.EnterRows(hidden, rows, "head"), head[Param::kFinalNorm],
                 layout_.config.norm_eps)
      .value;
}

at::Tensor Decoder::Scalars(const BlockParams& head, const at::Tensor& normed) {
  const at::Tensor sums = (normed.to(at::kFloat) * head[Param::kScore].to(at::kFloat)).sum(1);
  return head[Param::kScoreBias].defined() ? sums + head[Param::kScoreBias].to(at::kFloat) : sums;
}

at::Tensor Decoder::Logits(const at::Tensor& normed, const at::Tensor& unembedding,
                           double temperature) const {
  // The logit of padding is finite, because a rank's shard of the vocabulary may be all padding,
  // and 0 times infinity is NaN.
  constexpr double kNever = -1e30;
  at::Tensor logits = MatmulToFp32(normed, unembedding.t());
  if (temperature != 1) logits.div_(temperature);
  const int64_t real = std::max<int64_t>(0, layout_.config.vocab_size - layout_.first_token());
  if (real < logits.size(1)) logits.slice(1, real).fill_(kNever);
  return logits;
}

}  // namespace rankherd
