// Qwen3.5 has a gated delta net in three layers of four, and gated attention in the fourth. Its
// mixture of experts has a gated shared expert, and its vision tower is Qwen3-VL's.
#include "models/families/families.h"

namespace rankherd {
namespace {

GatedDeltaSpec ReadGatedDelta(ConfigReader& reader) {
  const auto size = [&](const std::string& key, int64_t fallback) {
    if (reader.Size(key, fallback) > 4096) reader.Refuse(key, "up to 4096 is");
    return reader.Size(key, fallback);
  };
  const GatedDeltaSpec spec = {.key_heads = size("linear_num_key_heads", 16),
                               .value_heads = size("linear_num_value_heads", 32),
                               .key_dim = size("linear_key_head_dim", 128),
                               .value_dim = size("linear_value_head_dim", 128),
                               .taps = reader.Size("linear_conv_kernel_dim", 4)};
  if (spec.value_heads % spec.key_heads != 0)
    reader.Fail("linear_num_key_heads", "must divide linear_num_value_heads");
  if (spec.taps < 2 || spec.taps > 16) reader.Refuse("linear_conv_kernel_dim", "2 to 16 are");
  return spec;
}

ModelConfig ReadQwen35Decoder(ConfigReader& reader, Family family) {
  const bool bias = reader.Flag("attention_bias");
  family.attention = {.qk_norm = AttentionSpec::QkNorm::kEachHead,
                      .qkv_bias = bias,
                      .output_bias = bias,
                      .gated = true};
  family.other_layer_type = "linear_attention";
  family.head_dim = 256;
  family.rope = {.sections = {11, 11, 10}, .interleaved = true, .rotated_share = 0.25};
  ModelConfig config = ReadDecoder(reader, family);
  config.norm_offset = 1;
  const GatedDeltaSpec gated_delta = ReadGatedDelta(reader);
  const int64_t period = reader.Size("full_attention_interval", 4);
  const auto is_linear = [&](int64_t index) { return (index + 1) % period != 0; };
  for (const int64_t index : ReadOtherLayers(reader, config, is_linear))
    config.layers[index].mixer = gated_delta;

  reader.Only("attn_output_gate", true);
  // The files may have a head for speculative decoding, and a text model's may have a tower.
  reader.Ignore({"mtp_num_hidden_layers"});
  config.files.unused = {"mtp.", "model.visual."};
  return config;
}

ModelConfig WithQwen35Tower(ConfigReader& reader, ModelConfig config) {
  config.files.unused = {"mtp."};
  AddQwen3Tower(reader, /*is_qwen35=*/true, config);
  return config;
}

}  // namespace

ModelConfig ReadQwen35Text(ConfigReader& reader) {
  ModelConfig config = ReadQwen35Decoder(reader, {.kv_heads = 4});
  RefuseOtherFeatures(reader);
  return config;
}

ModelConfig ReadQwen35MoeText(ConfigReader& reader) {
  // No layer has a dense MLP, so its size is only nominal.
  ModelConfig config = ReadQwen35Decoder(reader, {.intermediate_size = 0, .kv_heads = 2});
  MoeSpec experts = ReadExperts(reader, "num_experts");
  experts.normalized = true;
  experts.shared = {.module = "mlp.shared_expert",
                    .size = reader.Size("shared_expert_intermediate_size", 512),
                    .gated = true};
  for (LayerSpec& layer : config.layers) layer.mlp = experts;
  config.files.experts = FileConventions::Experts::kStacked;
  reader.Only("norm_topk_prob", true);
  RefuseOtherFeatures(reader);
  return config;
}

ModelConfig ReadQwen35(ConfigReader& reader) {
  return WithQwen35Tower(reader, ReadTextConfig(reader, ReadQwen35Text));
}

ModelConfig ReadQwen35Moe(ConfigReader& reader) {
  return WithQwen35Tower(reader, ReadTextConfig(reader, ReadQwen35MoeText));
}

}  // namespace rankherd
