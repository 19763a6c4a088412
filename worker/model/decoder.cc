#include "worker/model/decoder.h"

#include "worker/model/device.h"

namespace rankherd {
namespace {

at::Tensor RmsNorm(const ModelConfig& config, const at::Tensor& x, const at::Tensor& weight) {
  return at::rms_norm(x, {x.size(-1)}, weight, config.norm_eps);
}

at::Tensor SelfAttention(const ModelConfig& config, const BlockParams& layer, const at::Tensor& x,
                         const Rotary& rotary, Attend attend) {
  const int64_t tokens = x.size(0);
  std::vector<at::Tensor> qkv =
      at::linear(x, layer[Param::kQkv], layer[Param::kQkvBias])
          .view({tokens, -1, config.head_dim})
          .split_with_sizes({config.heads, config.kv_heads, config.kv_heads}, 1);
  if (config.qk_norm) {
    qkv[0] = RmsNorm(config, qkv[0], layer[Param::kQueryNorm]);
    qkv[1] = RmsNorm(config, qkv[1], layer[Param::kKeyNorm]);
  }
  const at::Tensor attended = attend(rotary.Apply(qkv[0]), rotary.Apply(qkv[1]), qkv[2]);
  return at::linear(attended.reshape({tokens, -1}), layer[Param::kAttentionOutput],
                    layer[Param::kAttentionOutputBias]);
}

at::Tensor GatedMlp(const BlockParams& layer, const at::Tensor& x) {
  const std::vector<at::Tensor> gate_up =
      at::linear(x, layer[Param::kGateUp], layer[Param::kGateUpBias]).chunk(2, 1);
  return at::linear(at::silu(gate_up[0]) * gate_up[1], layer[Param::kDown],
                    layer[Param::kDownBias]);
}

}  // namespace

Rotary::Rotary(const Rope& rope, const at::Tensor& positions, at::ScalarType type) {
  const at::Tensor frequencies = ToTensor(rope.frequencies, positions.options().dtype(at::kFloat));
  const at::Tensor angles = positions.to(at::kFloat).view({-1, 1, 1}) * frequencies;
  const at::Tensor cos = angles.cos() * rope.attention_factor;
  const at::Tensor sin = angles.sin() * rope.attention_factor;
  cos_ = at::cat({cos, cos}, -1).to(type);
  sin_ = at::cat({-sin, sin}, -1).to(type);
}

at::Tensor Rotary::Apply(const at::Tensor& x) const {
  // Element i pairs with element i + dim / 2.
  return at::addcmul(x * cos_, x.roll(x.size(-1) / 2, -1), sin_);
}

at::Tensor DecoderLayer(const ModelConfig& config, const BlockParams& layer,
                        const at::Tensor& hidden, const Rotary& rotary, Attend attend) {
  const at::Tensor mixed =
      hidden + SelfAttention(config, layer, RmsNorm(config, hidden, layer[Param::kAttentionNorm]),
                             rotary, attend);
  return mixed + GatedMlp(layer, RmsNorm(config, mixed, layer[Param::kMlpNorm]));
}

at::Tensor FinalNorm(const ModelConfig& config, const BlockParams& head, const at::Tensor& hidden) {
  return RmsNorm(config, hidden, head[Param::kFinalNorm]);
}

at::Tensor VocabularyLogProbs(const at::Tensor& normed, const at::Tensor& unembedding,
                              double temperature) {
  at::Tensor logits = at::linear(normed, unembedding).to(at::kFloat);
  if (temperature != 1) logits.div_(temperature);
  return logits.log_softmax(1);
}

}  // namespace rankherd
