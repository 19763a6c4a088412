// This file declares each family's config reader, and the parts that the readers share.
//
// A family is a function from its config.json to a ModelConfig with a spec for each layer, and a
// row of the table in models/model_config.cc. These functions record their errors in the
// ConfigReader. docs/adding-a-model.md walks through one.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "models/config_reader.h"
#include "models/model_config.h"
#include "models/rope.h"

namespace rankherd {

ModelConfig ReadGemma3(ConfigReader& reader);
ModelConfig ReadGemma3Text(ConfigReader& reader);
ModelConfig ReadGlm4Moe(ConfigReader& reader);
ModelConfig ReadLlama(ConfigReader& reader);
ModelConfig ReadMistral(ConfigReader& reader);
ModelConfig ReadOlmo2(ConfigReader& reader);
ModelConfig ReadOlmo3(ConfigReader& reader);
ModelConfig ReadPhi3(ConfigReader& reader);
ModelConfig ReadQwen2(ConfigReader& reader);
ModelConfig ReadQwen25Vl(ConfigReader& reader);
ModelConfig ReadQwen3(ConfigReader& reader);
ModelConfig ReadQwen3Moe(ConfigReader& reader);
ModelConfig ReadQwen3Vl(ConfigReader& reader);
ModelConfig ReadQwen3VlMoe(ConfigReader& reader);
ModelConfig ReadQwen35(ConfigReader& reader);
ModelConfig ReadQwen35Moe(ConfigReader& reader);
ModelConfig ReadQwen35MoeText(ConfigReader& reader);
ModelConfig ReadQwen35Text(ConfigReader& reader);
ModelConfig ReadSmolLm3(ConfigReader& reader);

// A Family says how a decoder differs from Llama's.
struct Family {
  // Every layer starts with these, and gets its sizes from the config.
  LayerNorms norms = {};
  AttentionSpec attention = {};
  MlpSpec mlp = {};
  // The entry of `layer_types` that the family has beside "full_attention", if it has any.
  std::string other_layer_type = {};
  // Whether the windowed layers have a RoPE of their own, and its base if that differs.
  bool has_window_rope = false;
  std::optional<double> window_theta = {};

  // The rest are the values for keys that a config omits, as in the family's config class in
  // transformers. An unset size is required, or follows from the other sizes.
  std::optional<int64_t> vocab_size = {};
  std::optional<int64_t> intermediate_size = {};
  std::optional<int64_t> heads = {};
  std::optional<int64_t> kv_heads = {};
  std::optional<int64_t> head_dim = {};
  int64_t max_positions = 32768;
  double norm_eps = 1e-6;
  bool tied_embeddings = false;
  std::optional<int64_t> padding_token = {};
  RopeDefaults rope = {};
};

// Reads a decoder's sizes and RoPE settings. All layers of the result have full attention and a
// dense MLP.
ModelConfig ReadDecoder(ConfigReader& reader, const Family& family);

// Returns the indices of the layers that `layer_types` does not give full attention. Without that
// key, `is_usually_other` says for each index whether it is among them.
std::vector<int64_t> ReadOtherLayers(ConfigReader& reader, const ModelConfig& config,
                                     absl::FunctionRef<bool(int64_t)> is_usually_other);

// Reads `sliding_window`. If the config has null there, the result is unset.
std::optional<int64_t> ReadWindow(ConfigReader& reader, std::optional<int64_t> fallback);
// Gives `layers` the window from ReadWindow(), which must be set if there are any. They also get
// the family's RoPE for windowed layers, if it has one.
void AddWindows(ConfigReader& reader, const std::vector<int64_t>& layers,
                std::optional<int64_t> fallback, ModelConfig& config);

// Reads the number of experts from `count_key`, how many a token visits, and their size.
MoeSpec ReadExperts(ConfigReader& reader, const std::string& count_key);

// Reads a multimodal model's decoder from its `text_config`.
ModelConfig ReadTextConfig(ConfigReader& reader,
                           absl::FunctionRef<ModelConfig(ConfigReader&)> read_decoder);

// Records an error for any unread key that looks as if it changes the computation. Call it after
// all supported keys have been read.
void RefuseOtherFeatures(ConfigReader& reader);

// The Qwen families build on each other with these. The first two set their own attention biases
// and QK norm, and the last one reads the tower of Qwen3-VL or, without DeepStack, of Qwen3.5.
ModelConfig ReadQwen2Decoder(ConfigReader& reader, Family family);
ModelConfig ReadQwen3Decoder(ConfigReader& reader, Family family);
void AddQwen3Experts(ConfigReader& reader, bool normalized, ModelConfig& config);
void AddQwen3Tower(ConfigReader& reader, bool is_qwen35, ModelConfig& config);

}  // namespace rankherd
