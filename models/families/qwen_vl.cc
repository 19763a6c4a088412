// This file reads the configs of Qwen2.5-VL, Qwen3-VL and Qwen3-VL-MoE. Each is a vision tower
// followed by a Qwen decoder.
#include <algorithm>
#include <cmath>
#include <functional>

#include "absl/functional/function_ref.h"
#include "models/families/families.h"

namespace rankherd {
namespace {

// Returns the tower's 2D RoPE. A patch's row rotates the first half of a head's channel pairs, and
// its column rotates the second half.
Rope RopeOfPatches(int64_t head_dim) {
  Rope rope = {.frequencies = {}, .coordinates = 2};
  for (const int64_t axis : {0, 1}) {
    for (const float frequency : PlainFrequencies(10000, head_dim / 2)) {
      rope.frequencies.push_back(frequency);
      rope.axes.push_back(axis);
    }
  }
  return rope;
}

// Reads the sizes of the vision tower. `vision` supplies the defaults for keys that are absent.
VisionConfig ReadTowerSizes(ConfigReader& tower, VisionConfig vision) {
  vision.layers = tower.Size("depth", vision.layers);
  vision.hidden_size = tower.Size("hidden_size", vision.hidden_size);
  vision.intermediate_size = tower.Size("intermediate_size", vision.intermediate_size);
  vision.heads = tower.Size("num_heads", 16);
  vision.patch = tower.Size("patch_size", vision.patch);
  vision.merge = tower.Size("spatial_merge_size", 2);
  vision.frames = tower.Size("temporal_patch_size", 2);
  tower.Only("in_channels", 3);
  for (const char* key : {"depth", "patch_size", "spatial_merge_size", "temporal_patch_size"}) {
    if (tower.Size(key, 1) > 256) tower.Refuse(key, "up to 256 is");
  }
  if (vision.hidden_size % (4 * vision.heads) != 0 || vision.hidden_size > 4096 * vision.heads) {
    tower.Fail("hidden_size", "must give each head a multiple of 4, up to 4096");
  } else {
    vision.rope = RopeOfPatches(vision.hidden_size / vision.heads);
  }
  return vision;
}

VisionConfig ReadQwen25Tower(ConfigReader& tower) {
  VisionConfig vision = ReadTowerSizes(tower, {.layers = 32,
                                               .hidden_size = 3584,
                                               .intermediate_size = 3420,
                                               .patch = 14,
                                               .gated = true,
                                               .images = {{0.48145466, 0.4578275, 0.40821073},
                                                          {0.26862954, 0.26130258, 0.27577711},
                                                          3136,
                                                          1003520},
                                               .prefix = "visual.",
                                               .merger_modules = {"ln_q", "mlp.0", "mlp.2"}});
  tower.Only("hidden_act", "silu");
  vision.window = tower.Size("window_size", 112) / vision.token_side();
  if (vision.window == 0) tower.Fail("window_size", "must cover a token at least");
  vision.full_layers = tower.Indices("fullatt_block_indexes", {7, 15, 23, 31});
  return vision;
}

VisionConfig ReadQwen3Tower(ConfigReader& tower) {
  VisionConfig vision =
      ReadTowerSizes(tower, {.layers = 27,
                             .hidden_size = 1152,
                             .intermediate_size = 4304,
                             .patch = 16,
                             .images = {{0.5, 0.5, 0.5}, {0.5, 0.5, 0.5}, 1 << 16, 1 << 24},
                             .prefix = "model.visual.",
                             .merger_modules = {"norm", "linear_fc1", "linear_fc2"}});
  tower.Only("hidden_act", "gelu_pytorch_tanh");
  const int64_t places = tower.Size("num_position_embeddings", 2304);
  vision.table_side = std::llround(std::sqrt(places));
  if (vision.table_side * vision.table_side != places)
    tower.Fail("num_position_embeddings", "must be a square");
  const std::vector<int64_t>& deep = vision.deepstack_layers =
      tower.Indices("deepstack_visual_indexes", {8, 16, 24});
  if (std::ranges::adjacent_find(deep, std::greater_equal()) != deep.end() ||
      (!deep.empty() && deep.back() >= vision.layers))
    tower.Fail("deepstack_visual_indexes", "must rise, and stay below depth");
  return vision;
}

ModelConfig ReadWithTower(ConfigReader& reader,
                          absl::FunctionRef<ModelConfig(ConfigReader&)> read_decoder,
                          absl::FunctionRef<VisionConfig(ConfigReader&)> read_tower) {
  // Early configs have the decoder's keys at the top level. Later ones have them in text_config,
  // which wins, and may repeat them at the top level.
  ConfigReader section = reader.Section("text_config");
  ConfigReader& text = reader.Raw("text_config").is_null() ? reader : section;
  ModelConfig config = read_decoder(text);
  config.tied_embeddings = reader.Flag("tie_word_embeddings", config.tied_embeddings);
  if (config.rope.coordinates != 3) text.Fail("mrope_section", "must have three counts");

  ConfigReader tower = reader.Section("vision_config");
  VisionConfig vision = read_tower(tower);
  if (tower.Size("out_hidden_size", 3584) != config.hidden_size)
    tower.Fail("out_hidden_size", "must be the decoder's hidden_size");
  const auto token = [&](const std::string& key, int64_t fallback) {
    return static_cast<int32_t>(reader.Raw(key) == 0 ? 0 : reader.Size(key, fallback));
  };
  vision.image_token = token("image_token_id", 151655);
  vision.start_token = token("vision_start_token_id", 151652);
  vision.end_token = token("vision_end_token_id", 151653);
  config.vision = std::move(vision);

  if (!reader.Raw("quantization_config").empty()) reader.Refuse("quantization_config");
  RefuseOtherFeatures(text);
  RefuseOtherFeatures(tower);
  reader.Adopt("text_config", section);
  reader.Adopt("vision_config", tower);
  return config;
}

ModelConfig ReadQwen3VlDecoder(ConfigReader& text, std::optional<int64_t> head_dim) {
  ModelConfig config = ReadQwen3Decoder(
      text, {.head_dim = head_dim,
             .max_positions = 128000,
             .rope = {.theta = 5e5, .sections = {24, 20, 20}, .interleaved = true}});
  config.prefix = "model.language_model.";
  return config;
}

}  // namespace

ModelConfig ReadQwen25Vl(ConfigReader& reader) {
  const auto decoder = [](ConfigReader& text) {
    return ReadQwen2Decoder(text, {.norm_eps = 1e-5, .rope = {.theta = 1e6}});
  };
  return ReadWithTower(reader, decoder, ReadQwen25Tower);
}

ModelConfig ReadQwen3Vl(ConfigReader& reader) {
  const auto decoder = [](ConfigReader& text) { return ReadQwen3VlDecoder(text, 128); };
  return ReadWithTower(reader, decoder, ReadQwen3Tower);
}

ModelConfig ReadQwen3VlMoe(ConfigReader& reader) {
  const auto decoder = [](ConfigReader& text) {
    ModelConfig config = ReadQwen3VlDecoder(text, std::nullopt);
    config.experts = ReadQwen3Experts(text, config.layers);
    // This family always normalizes the top-k router weights, whatever norm_topk_prob says.
    config.experts.normalized = true;
    return config;
  };
  return ReadWithTower(reader, decoder, ReadQwen3Tower);
}

}  // namespace rankherd
