// Gemma 3 has a sliding window in five layers of six, four norms in each layer, and a GELU MLP.
#include <cmath>

#include "models/families/families.h"

namespace rankherd {

ModelConfig ReadGemma3Text(ConfigReader& reader) {
  const bool bias = reader.Flag("attention_bias");
  ModelConfig config =
      ReadDecoder(reader, {.norms = {.after_mixer = "post_attention_layernorm",
                                     .before_mlp = "pre_feedforward_layernorm",
                                     .after_mlp = "post_feedforward_layernorm"},
                           .attention = {.qk_norm = AttentionSpec::QkNorm::kEachHead,
                                         .qkv_bias = bias,
                                         .output_bias = bias},
                           .mlp = {.activation = MlpSpec::Activation::kGeluTanh},
                           .other_layer_type = "sliding_attention",
                           .has_window_rope = true,
                           .window_theta = reader.Positive("rope_local_base_freq", 1e4),
                           .vocab_size = 262208,
                           .heads = 8,
                           .kv_heads = 4,
                           .head_dim = 256,
                           .max_positions = 131072,
                           .tied_embeddings = true,
                           .padding_token = 0,
                           .rope = {.theta = 1e6}});
  config.norm_offset = 1;
  config.embedding_scale = std::sqrt(static_cast<double>(config.hidden_size));

  const int64_t period = reader.Size("sliding_window_pattern", 6);
  const auto slides = [&](int64_t index) { return (index + 1) % period != 0; };
  AddWindows(reader, ReadOtherLayers(reader, config, slides), /*fallback=*/4096, config);

  // Scores are divided by the root of this key, and not of the head size. RoPE's factor makes up
  // the difference, since it multiplies both the queries and the keys.
  const auto head_dim = static_cast<double>(config.layers.front().attention().head_dim);
  const double ratio = head_dim / reader.Positive("query_pre_attn_scalar", 256);
  for (Rope& rope : config.ropes) rope.attention_factor *= std::pow(ratio, 0.25);

  reader.Only("hidden_activation", "gelu_pytorch_tanh");
  RefuseOtherFeatures(reader);
  return config;
}

// Only the text model of a multimodal checkpoint is trained.
ModelConfig ReadGemma3(ConfigReader& reader) {
  ModelConfig config = ReadTextConfig(reader, ReadGemma3Text);
  config.files.prefix = "language_model.model.";
  config.files.unused = {"vision_tower.", "multi_modal_projector.", "model.vision_tower.",
                         "model.multi_modal_projector."};
  return config;
}

}  // namespace rankherd
