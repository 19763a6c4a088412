#include "worker/layers/decoder.h"

#include <algorithm>
#include <optional>

namespace rankherd {
namespace {

// As in transformers, the scale is first rounded to the dtype of the embeddings.
at::Tensor TimesEmbeddingScale(const at::Tensor& x, const ModelConfig& config) {
  if (config.embedding_scale == 1) return x;
  const auto scale = static_cast<float>(config.embedding_scale);
  return x * (x.scalar_type() == at::kBFloat16 ? static_cast<float>(at::BFloat16(scale)) : scale);
}

}  // namespace

Decoder::TokenRows Decoder::RowsOf(const at::Tensor& tokens) const {
  const at::Tensor shifted = tokens - layout_.first_token();
  const at::Tensor rows = shifted.clamp(0, layout_.local_vocabulary - 1);
  return {rows, rows.ne(shifted).unsqueeze(1)};
}

at::Tensor Decoder::Embed(const BlockParams& embedding, const at::Tensor& tokens) const {
  const auto [rows, foreign] = RowsOf(tokens);
  const at::Tensor own =
      embedding[Param::kEmbedding].index_select(0, rows).masked_fill_(foreign, 0);
  return parallel_.Sum(TimesEmbeddingScale(own, layout_.config), "embedding");
}

void Decoder::EmbedBackward(const at::Tensor& tokens, const at::Tensor& hidden_gradient,
                            const BlockParams& gradients) const {
  const auto [rows, foreign] = RowsOf(tokens);
  const std::optional<int64_t>& padding = layout_.config.padding_token;
  const at::Tensor skipped = padding ? foreign | tokens.eq(*padding).unsqueeze(1) : foreign;
  const at::Tensor gradient =
      TimesEmbeddingScale(parallel_.SumBackward(hidden_gradient, "embedding"), layout_.config);
  gradients[Param::kEmbedding].index_add_(0, rows, gradient.masked_fill(skipped, 0).to(at::kFloat));
}

SumAndNorm Decoder::Enter(const std::string& label, const Residual& hidden,
                          const at::Tensor& weight) const {
  if (weight.defined() && (!hidden.base.requires_grad() || !parallel_.SumsGradientOnEntry()))
    return AddAndNorm(hidden, weight, norm());
  // The ranks sum the norm's gradient, but each already has the residual connection's whole
  // gradient. So the two cannot be fused.
  const at::Tensor sum = hidden.Sum();
  const at::Tensor entered = parallel_.Enter(sum, label);
  return {sum, weight.defined() ? RmsNorm(entered, weight, norm()) : Operand::Kept(entered)};
}

at::Tensor Decoder::Leave(const at::Tensor& output, const at::Tensor& weight) const {
  if (!weight.defined()) return output;
  // The ranks' gradients of the weight are summed later. Without sequence parallelism, each rank
  // would have the whole of it here, so only the first takes it.
  const bool is_repeated = parallel_.SumsGradientOnEntry() && ranks().rank() > 0;
  return RmsNorm(output, is_repeated ? Detached(weight) : weight, norm()).value;
}

Residual Decoder::Layer(size_t block, const BlockParams& layer, const Residual& hidden,
                        const PassContext& context) const {
  const BlockLayout& own = layout_.blocks[block];
  const LayerSpec& spec = layout_.config.layers[own.index];
  const auto run = [&](const auto& kinds, const char* name, const Residual& input, Param before,
                       Param after) {
    const Sublayer sublayer = {layout_, mesh_, parallel_, context, own, layer, own.name + name};
    const SumAndNorm entered = Enter(sublayer.label, input, layer[before]);
    const at::Tensor output = std::visit(
        [&](const auto& kind) { return Forward(kind, sublayer, entered.normed); }, kinds);
    return Residual{entered.sum, Leave(output, layer[after])};
  };
  if (own.kind == BlockLayout::Kind::kExperts)
    return run(spec.mlp, "", hidden, Param::kMlpNorm, Param::kNormAfterMlp);
  const Residual mixed =
      run(spec.mixer, ".attention", hidden, Param::kAttentionNorm, Param::kNormAfterMixer);
  return own.ends_layer ? run(spec.mlp, ".mlp", mixed, Param::kMlpNorm, Param::kNormAfterMlp)
                        : mixed;
}

at::Tensor Decoder::Head(const BlockParams& head, const at::Tensor& hidden,
                         const at::Tensor& rows) const {
  return RmsNorm(parallel_.EnterRows(hidden, rows, "head"), head[Param::kFinalNorm], norm()).value;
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
