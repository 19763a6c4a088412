// OLMo 2 normalizes the outputs of its sublayers instead of their inputs, and has a QK norm over
// all heads together. OLMo 3 adds a sliding window in three layers of four.
#include "models/families/families.h"

namespace rankherd {
namespace {

Family OlmoFamily(ConfigReader& reader) {
  const bool bias = reader.Flag("attention_bias");
  return {.norms = {.before_mixer = "",
                    .after_mixer = "post_attention_layernorm",
                    .before_mlp = "",
                    .after_mlp = "post_feedforward_layernorm"},
          .attention = {.qk_norm = AttentionSpec::QkNorm::kAllHeads,
                        .qkv_bias = bias,
                        .output_bias = bias},
          .max_positions = 2048,
          .norm_eps = 1e-5,
          .padding_token = 1};
}

}  // namespace

ModelConfig ReadOlmo2(ConfigReader& reader) {
  ModelConfig config = ReadDecoder(reader, OlmoFamily(reader));
  RefuseOtherFeatures(reader);
  return config;
}

ModelConfig ReadOlmo3(ConfigReader& reader) {
  Family family = OlmoFamily(reader);
  family.other_layer_type = "sliding_attention";
  family.has_window_rope = true;
  ModelConfig config = ReadDecoder(reader, family);
  const auto slides = [](int64_t index) { return (index + 1) % 4 != 0; };
  AddWindows(reader, ReadOtherLayers(reader, config, slides), /*fallback=*/4096, config);
  RefuseOtherFeatures(reader);
  return config;
}

}  // namespace rankherd
