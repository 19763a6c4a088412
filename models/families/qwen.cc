// This file reads the configs of Qwen2 (which includes Qwen2.5), Qwen3 and Qwen3-MoE.
#include <algorithm>

#include "models/families/families.h"

namespace rankherd {
namespace {

// Rejects sliding-window attention if any layer would use it. Qwen configs often name a window that
// is unused: it applies only with `use_sliding_window`, and from layer `max_window_layers` on.
void RefuseSlidingWindow(ConfigReader& reader, int64_t layers) {
  const bool has_window = !reader.Raw("sliding_window").is_null();
  const bool reaches_a_layer = reader.Raw("max_window_layers") < layers;
  if (reader.Flag("use_sliding_window") && has_window && reaches_a_layer &&
      reader.Raw("layer_types").is_null())
    reader.Refuse("use_sliding_window");
}

}  // namespace

ModelConfig ReadQwen2Decoder(ConfigReader& reader, const DecoderDefaults& defaults) {
  ModelConfig config = ReadDecoder(reader, defaults);
  config.qkv_bias = true;
  // Every Qwen2 has a QKV bias, and some configs say so. transformers ignores both of these keys,
  // so they are only marked as read.
  reader.Raw("attention_bias");
  reader.Raw("qkv_bias");
  RefuseSlidingWindow(reader, config.layers);
  return config;
}

ModelConfig ReadQwen3Decoder(ConfigReader& reader, const DecoderDefaults& defaults) {
  ModelConfig config = ReadDecoder(reader, defaults);
  config.qkv_bias = config.attention_output_bias = reader.Flag("attention_bias");
  config.qk_norm = true;
  // Every Qwen3 has QK norm, and some configs say so. transformers ignores this key, so it is only
  // marked as read.
  reader.Raw("use_qk_norm");
  RefuseSlidingWindow(reader, config.layers);
  return config;
}

ExpertConfig ReadQwen3Experts(ConfigReader& reader, int64_t layers) {
  // transformers 5 saves the expert count as num_local_experts, and transformers 4 as num_experts.
  const bool has_new_name = !reader.Raw("num_local_experts").is_null();
  reader.Raw("num_experts");
  const std::string count_key = has_new_name ? "num_local_experts" : "num_experts";
  ExpertConfig experts = {.count = reader.Size(count_key),
                          .per_token = reader.Size("num_experts_per_tok"),
                          .intermediate_size = reader.Size("moe_intermediate_size"),
                          .normalized = reader.Flag("norm_topk_prob")};
  if (experts.count > 4096) reader.Refuse(count_key, "up to 4096 are");
  if (experts.per_token > experts.count)
    reader.Fail("num_experts_per_tok", "must be at most " + count_key);
  const int64_t step = reader.Size("decoder_sparse_step", 1);
  const std::vector<int64_t> dense = reader.Indices("mlp_only_layers");
  for (int64_t layer = step - 1; layer < layers && !reader.problem(); layer += step) {
    if (std::ranges::count(dense, layer) == 0) experts.layers.push_back(layer);
  }
  // These keys configure the MoE load-balancing loss. They do not change the model's output, so
  // they are only marked as read.
  reader.Raw("router_aux_loss_coef");
  reader.Raw("output_router_logits");
  return experts;
}

ModelConfig ReadQwen2(ConfigReader& reader) {
  ModelConfig config = ReadQwen2Decoder(reader, {});
  RefuseOtherFeatures(reader);
  return config;
}

ModelConfig ReadQwen3(ConfigReader& reader) {
  ModelConfig config = ReadQwen3Decoder(reader, {.head_dim = 128});
  RefuseOtherFeatures(reader);
  return config;
}

ModelConfig ReadQwen3Moe(ConfigReader& reader) {
  ModelConfig config = ReadQwen3Decoder(reader, {});
  config.experts = ReadQwen3Experts(reader, config.layers);
  config.experts.saved_apart = true;
  // Qwen3-MoE ignores max_window_layers, so an enabled sliding window would apply to every layer.
  if (!reader.Raw("sliding_window").is_null()) reader.Only("use_sliding_window", false);
  RefuseOtherFeatures(reader);
  return config;
}

}  // namespace rankherd
