// This file describes a model's architecture, as read from a Hugging Face config.json that
// transformers 4 or 5 wrote.
#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "models/layers/layer_spec.h"

namespace rankherd {

struct Rope {
  // RoPE's inverse frequencies, in radians per position, for each pair of channels. Any context
  // scaling is already applied. If there are fewer pairs than half a head, only the head's first
  // channels are rotated.
  std::vector<float> frequencies;
  // The factor by which RoPE's cos and sin are multiplied. YaRN sets it.
  double attention_factor = 1;
  // The number of coordinates in a position. If there are several (M-RoPE), `axes` gives the
  // coordinate that rotates each channel pair.
  int coordinates = 1;
  std::vector<int64_t> axes = {};
  // LongRoPE has other frequencies for sequences of more than `short_positions` tokens. See
  // ForSequencesUpTo().
  std::vector<float> long_frequencies = {};
  std::optional<int64_t> short_positions = {};
};

// ImageSettings says how the model's image processor normalizes and resizes an image.
struct ImageSettings {
  std::array<float, 3> mean = {};
  std::array<float, 3> deviation = {};
  int64_t min_pixels = 0;
  int64_t max_pixels = 0;
};

// VisionConfig describes the vision tower, a ViT over an image's patches. Its merger turns each
// square of merge x merge patches into one token for the decoder.
struct VisionConfig {
  int64_t token_side() const { return patch * merge; }
  // Returns the number of input values in a patch. A still image is repeated in all `frames`.
  int64_t patch_values() const { return 3 * frames * patch * patch; }
  // Returns the number of feature vectors for each image token: its input embedding, and one
  // DeepStack feature to add after each of the decoder's first layers.
  int64_t levels() const { return 1 + std::ssize(deepstack_layers); }

  int64_t layers = 0;
  int64_t hidden_size = 0;
  int64_t intermediate_size = 0;
  int64_t heads = 0;
  int64_t patch = 0;
  int64_t merge = 0;
  int64_t frames = 0;
  Rope rope = {};
  // If this is true, the tower has RMSNorm, a gated MLP and no bias in the patch embedding.
  // Otherwise it has LayerNorm and a GELU MLP.
  bool gated = false;
  // The side of the square attention windows, in merged tokens, or 0 if there are no windows. The
  // layers in `full_layers` attend over the whole image.
  int64_t window = 0;
  std::vector<int64_t> full_layers = {};
  // The side of the square table of learned position embeddings, which is interpolated to each
  // image's size. It is 0 if the tower has no such table.
  int64_t table_side = 0;
  // The DeepStack layers of the tower. The output of the i-th of them goes through a merger of its
  // own, and is added after the decoder's layer i.
  std::vector<int64_t> deepstack_layers = {};

  int32_t image_token = 0;
  int32_t start_token = 0;
  int32_t end_token = 0;
  ImageSettings images = {};

  std::string prefix = {};
  // The Hugging Face module names of a merger's norm and its two linear layers.
  std::array<std::string, 3> merger_modules = {};
  // Whether the tower is left untrained. The job sets this, and config.json does not.
  bool frozen = false;
};

// These LoRA targets are the stacked matrices of a MoE layer's experts.
inline constexpr const char* kExpertsGateUp = "experts.gate_up_proj";
inline constexpr const char* kExpertsDown = "experts.down_proj";

struct LoraConfig {
  double scale() const { return alpha / static_cast<double>(rank); }

  int64_t rank = 0;
  double alpha = 0;
  // The matrices of each decoder layer that get an adapter, such as "q_proj".
  std::set<std::string> targets = {};
};

// A Head is what a model computes from a token's final hidden state: the next token's logits, a
// critic's value, or a reward model's score.
enum class Head : uint8_t { kLanguage, kValue, kScore };

// FileConventions says how a family's safetensors files name and store its tensors.
struct FileConventions {
  // An export writes the experts of a layer as separate tensors, or stacks them in one tensor, with
  // each expert's input dimension either first or last.
  enum class Experts : uint8_t { kApart, kStackedInputsFirst, kStacked };

  // The prefix of the names of the decoder's weights.
  std::string prefix = "model.";
  // Whether transformers has the decoder as the `language_model` of a multimodal model.
  bool is_multimodal = false;
  Experts experts = Experts::kApart;
  // The prefixes of tensors that no pass computes with, such as a head for speculative decoding.
  // They are not loaded, and an export copies them from the model that the job started from.
  std::vector<std::string> unused = {};
};

struct ModelConfig {
  // Returns the spec of the first layer that has this kind of mixer or MLP, or null if none has.
  const GatedDeltaSpec* gated_delta() const;
  const MoeSpec* experts() const;
  // Returns the sliding window of the layers that have one.
  std::optional<int64_t> window() const;
  // Returns the number of MoE layers before the layer with the index `end`.
  int64_t MoeLayersBefore(int64_t end) const;
  // Returns the number of experts that one token visits in all layers together.
  int64_t choices_per_token() const;

  int64_t vocab_size = 0;
  int64_t hidden_size = 0;
  std::vector<LayerSpec> layers = {};
  // A model has at least one RoPE, and all of its RoPEs have the same number of coordinates.
  std::vector<Rope> ropes = {};
  int64_t max_positions = 0;
  double norm_eps = 0;
  // The decoder's norms multiply by their weights plus this.
  float norm_offset = 0;
  double embedding_scale = 1;
  bool tied_embeddings = false;
  // The padding token. As with padding_idx in transformers, looking it up gives its embedding no
  // gradient.
  std::optional<int64_t> padding_token = {};
  // The sizes that config.json gives, as the text that a checkpoint records.
  std::string sizes = {};
  FileConventions files = {};
  std::optional<VisionConfig> vision = {};
  // If the model has adapters, all of its other weights are frozen. See trained_parts.h.
  std::optional<LoraConfig> lora = {};
  Head head = Head::kLanguage;
  // Whether the files are those of a language model, so that the value head starts at zero.
  bool has_new_head = false;
};

// Returns `model` as it computes in a job whose sequences have up to `tokens` tokens. transformers
// chooses between LongRoPE's two sets of frequencies for each batch, so there a sequence's result
// depends on its neighbours. Here the choice is made once. If the short set is chosen,
// `short_positions` stays set, and no sequence may exceed it.
ModelConfig ForSequencesUpTo(ModelConfig model, int64_t tokens);

// Returns OUT_OF_RANGE if `model` cannot compute a sequence of `tokens` tokens.
absl::Status CheckSequenceLength(const ModelConfig& model, int64_t tokens);

// Reads `folder`/config.json, and the image processor's config if there is one. If the config uses
// an unimplemented feature that would change the model's output, the error names that key.
absl::StatusOr<ModelConfig> ReadModelConfig(const std::filesystem::path& folder,
                                            Head head = Head::kLanguage);

}  // namespace rankherd
