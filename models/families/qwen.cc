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

ModelConfig ReadQwen2Decoder(ConfigReader& reader, Family family) {
  family.attention.qkv_bias = true;
  ModelConfig config = ReadDecoder(reader, family);
  // Every Qwen2 has a QKV bias, and some configs say so.
  reader.Ignore({"attention_bias", "qkv_bias"});
  RefuseSlidingWindow(reader, std::ssize(config.layers));
  return config;
}

ModelConfig ReadQwen3Decoder(ConfigReader& reader, Family family) {
  family.attention.qkv_bias = family.attention.output_bias = reader.Flag("attention_bias");
  family.attention.qk_norm = AttentionSpec::QkNorm::kEachHead;
  ModelConfig config = ReadDecoder(reader, family);
  // Every Qwen3 has QK norm, and some configs say so.
  reader.Ignore({"use_qk_norm"});
  RefuseSlidingWindow(reader, std::ssize(config.layers));
  return config;
}

void AddQwen3Experts(ConfigReader& reader, bool normalized, ModelConfig& config) {
  MoeSpec experts = ReadExperts(reader, "num_experts");
  experts.normalized = normalized;
  const int64_t step = reader.Size("decoder_sparse_step", 1);
  const std::vector<int64_t> dense = reader.Indices("mlp_only_layers");
  for (int64_t index = step - 1; index < std::ssize(config.layers); index += step) {
    if (std::ranges::count(dense, index) == 0) config.layers[index].mlp = experts;
  }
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
  AddQwen3Experts(reader, reader.Flag("norm_topk_prob"), config);
  // Qwen3-MoE ignores max_window_layers, so an enabled sliding window would apply to every layer.
  if (!reader.Raw("sliding_window").is_null()) reader.Only("use_sliding_window", false);
  RefuseOtherFeatures(reader);
  return config;
}

}  // namespace rankherd
