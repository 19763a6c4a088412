// The shape of a decoder, from a Hugging Face config.json of transformers 4 or 5.
#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "absl/status/statusor.h"

namespace rankherd {

struct Rope {
  // Radians per position, for each of the head_dim / 2 pairs, with any scaling applied.
  std::vector<float> frequencies;
  // Multiplies cos and sin.
  double attention_factor = 1;
  // Where a position has several coordinates, how many consecutive pairs follow each of them.
  std::vector<int64_t> sections = {};
};

struct ModelConfig {
  int64_t vocab_size = 0;
  int64_t hidden_size = 0;
  int64_t intermediate_size = 0;
  int64_t layers = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  int64_t max_positions = 0;
  double norm_eps = 0;
  bool tied_embeddings = false;
  bool qkv_bias = false;
  bool attention_output_bias = false;
  bool mlp_bias = false;
  bool qk_norm = false;
  Rope rope;
};

// Reads `folder`/config.json. A feature that would change what the model computes, and that is not
// implemented, is refused by name.
absl::StatusOr<ModelConfig> ReadModelConfig(const std::filesystem::path& folder);

}  // namespace rankherd
