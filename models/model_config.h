// The shape of a model, from a Hugging Face config.json of transformers 4 or 5.
#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace rankherd {

struct Rope {
  // Radians per position, for each of the head_dim / 2 pairs, with any scaling applied.
  std::vector<float> frequencies;
  // Multiplies cos and sin.
  double attention_factor = 1;
  // Of a position. Where it has several, `axes` says which of them each pair follows.
  int coordinates = 1;
  std::vector<int64_t> axes = {};
};

struct ExpertConfig {
  // 0 in a dense model.
  int64_t count = 0;
  int64_t per_token = 0;
  int64_t intermediate_size = 0;
  // A token's weights are scaled to add up to 1.
  bool normalized = false;
  // The layers that have experts. The others have a dense MLP.
  std::vector<int64_t> layers = {};
  // transformers loads a tensor for each expert, and an export has those. Otherwise it is stacked.
  bool saved_apart = false;
};

// What the model's processor does with an image.
struct ImageSettings {
  std::array<float, 3> mean = {};
  std::array<float, 3> deviation = {};
  int64_t min_pixels = 0;
  int64_t max_pixels = 0;
};

// A transformer over an image's patches, whose merger makes a token of each merge x merge of them.
struct VisionConfig {
  int64_t token_side() const { return patch * merge; }
  // Of a patch. A still image fills all of its frames.
  int64_t patch_values() const { return 3 * frames * patch * patch; }
  // The features that a token gets: its embedding, and a term after each of the first layers.
  int64_t levels() const { return 1 + std::ssize(deep_layers); }

  int64_t layers = 0;
  int64_t hidden_size = 0;
  int64_t intermediate_size = 0;
  int64_t heads = 0;
  int64_t patch = 0;
  int64_t merge = 0;
  int64_t frames = 0;
  Rope rope = {};
  // RMS norms, a gated MLP and no bias on patches. Otherwise layer norms, and an MLP with GELU.
  bool gated = false;
  // Attention is within squares of so many tokens a side, except in `full_layers`. 0: no windows.
  int64_t window = 0;
  std::vector<int64_t> full_layers = {};
  // Of a square table of learnt positions, which is stretched over each image. 0: none.
  int64_t table_side = 0;
  // After each, a merger of its own makes features for the decoder's next layer in turn.
  std::vector<int64_t> deep_layers = {};

  int32_t image_token = 0;
  int32_t start_token = 0;
  int32_t end_token = 0;
  ImageSettings images = {};

  std::string prefix = {};
  // A merger's norm and its two linear layers.
  std::array<std::string, 3> merger_modules = {};
  // A job's choice, and no part of the config.
  bool frozen = false;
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
  // Its embedding gets no gradient as an input, as in transformers.
  std::optional<int64_t> padding_token = {};
  Rope rope;
  // Of the names of the decoder's weights.
  std::string prefix = "model.";
  ExpertConfig experts = {};
  std::optional<VisionConfig> vision = {};
};

// Reads `folder`/config.json, and any processor's config beside it. A feature that would change
// what the model computes, and that is not implemented, is refused by name.
absl::StatusOr<ModelConfig> ReadModelConfig(const std::filesystem::path& folder);

}  // namespace rankherd
