// This file reads the configs of Qwen2.5-VL, Qwen3-VL and Qwen3-VL-MoE. Each is a vision tower
// followed by a Qwen decoder.
#include <algorithm>
#include <cmath>
#include <functional>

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

VisionConfig ReadQwen3Tower(ConfigReader& tower, bool has_deepstack) {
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
  if (!has_deepstack) return vision;
  const std::vector<int64_t>& deep = vision.deepstack_layers =
      tower.Indices("deepstack_visual_indexes", {8, 16, 24});
  if (std::ranges::adjacent_find(deep, std::greater_equal()) != deep.end() ||
      (!deep.empty() && deep.back() >= vision.layers))
    tower.Fail("deepstack_visual_indexes", "must rise, and stay below depth");
  return vision;
}

// `image_token` and `start_token` are the defaults of their keys.
void AddTower(ConfigReader& reader, ConfigReader& tower, VisionConfig vision, int64_t image_token,
              int64_t start_token, ModelConfig& config) {
  if (config.ropes.front().coordinates != 3) reader.Fail("mrope_section", "must have three counts");
  if (tower.Size("out_hidden_size", 3584) != config.hidden_size)
    tower.Fail("out_hidden_size", "must be the decoder's hidden_size");
  vision.image_token = static_cast<int32_t>(reader.Index("image_token_id", image_token));
  vision.start_token = static_cast<int32_t>(reader.Index("vision_start_token_id", start_token));
  vision.end_token = static_cast<int32_t>(reader.Index("vision_end_token_id", start_token + 1));
  config.vision = std::move(vision);
  RefuseOtherFeatures(tower);
  reader.Adopt("vision_config", tower);
}

ModelConfig ReadQwen3VlDecoder(ConfigReader& text, std::optional<int64_t> head_dim) {
  return ReadQwen3Decoder(text,
                          {.head_dim = head_dim,
                           .max_positions = 128000,
                           .rope = {.theta = 5e5, .sections = {24, 20, 20}, .interleaved = true}});
}

}  // namespace

void AddQwen3Tower(ConfigReader& reader, bool is_qwen35, ModelConfig& config) {
  ConfigReader tower = reader.Section("vision_config");
  config.files.prefix = "model.language_model.";
  AddTower(reader, tower, ReadQwen3Tower(tower, /*has_deepstack=*/!is_qwen35),
           is_qwen35 ? 248056 : 151655, is_qwen35 ? 248053 : 151652, config);
}

ModelConfig ReadQwen25Vl(ConfigReader& reader) {
  ModelConfig config = ReadTextConfig(reader, [](ConfigReader& text) {
    return ReadQwen2Decoder(text, {.norm_eps = 1e-5, .rope = {.theta = 1e6}});
  });
  ConfigReader tower = reader.Section("vision_config");
  AddTower(reader, tower, ReadQwen25Tower(tower), 151655, 151652, config);
  return config;
}

ModelConfig ReadQwen3Vl(ConfigReader& reader) {
  ModelConfig config =
      ReadTextConfig(reader, [](ConfigReader& text) { return ReadQwen3VlDecoder(text, 128); });
  AddQwen3Tower(reader, /*is_qwen35=*/false, config);
  return config;
}

ModelConfig ReadQwen3VlMoe(ConfigReader& reader) {
  ModelConfig config = ReadTextConfig(reader, [](ConfigReader& text) {
    ModelConfig decoder = ReadQwen3VlDecoder(text, std::nullopt);
    // This family always normalizes the top-k router weights, whatever norm_topk_prob says.
    text.Ignore({"norm_topk_prob"});
    AddQwen3Experts(text, /*normalized=*/true, decoder);
    return decoder;
  });
  config.files.experts = FileConventions::Experts::kStackedInputsFirst;
  AddQwen3Tower(reader, /*is_qwen35=*/false, config);
  return config;
}

}  // namespace rankherd
