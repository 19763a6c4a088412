#include "job/estimate/tower_memory.h"

#include <algorithm>
#include <cmath>

namespace rankherd {
namespace {

// Returns the most patches that one rank encodes. An image is never split across ranks.
double OwnPatches(const v1::JobSpec::Data& data, const VisionConfig& vision, const Mesh& mesh,
                  double image_tokens) {
  const int64_t pixels = data.has_max_pixels() ? data.max_pixels() : vision.images.max_pixels;
  const auto largest = static_cast<double>(std::clamp<int64_t>(
      pixels / (vision.token_side() * vision.token_side()), 1, data.max_prompt_tokens()));
  const double own = std::ceil(image_tokens / largest / (mesh.cp * mesh.tp)) * largest;
  return std::min(image_tokens, own) * static_cast<double>(vision.merge * vision.merge);
}

}  // namespace

TowerMemory EstimateTower(const v1::JobSpec& job, const ModelConfig& config, const Mesh& mesh,
                          double image_tokens, double size) {
  if (!config.vision) return {};
  const VisionConfig& vision = *config.vision;
  const auto of_patches = [patches = OwnPatches(job.data(), vision, mesh, image_tokens),
                           size](int64_t width) {
    return patches * size * static_cast<double>(width);
  };
  const int64_t hidden = vision.hidden_size;
  const double table =
      image_tokens * size * static_cast<double>(vision.levels() * config.hidden_size);
  // The patch embedding's input is a patch with all its frames. The single frame that is repeated
  // to make them, and that frame's raw bytes, are in memory at the same time.
  const int64_t input = vision.patch_values() + vision.patch_values() / vision.frames * 3 / 2;
  const int64_t working = 4 * hidden + 3 * vision.intermediate_size;
  TowerMemory memory = {.features = table / (mesh.cp * (mesh.sp ? mesh.tp : 1)),
                        .in_layer = table + of_patches(std::max(input, working))};
  memory.in_training = memory.in_layer;
  if (config.vision->frozen) return memory;

  // LayerNorm's outputs are saved for the backward pass, while RMSNorm's outputs are recomputed.
  const int64_t layer = (vision.gated ? 8 : 10) * hidden + 2 * vision.intermediate_size;
  const bool recompute = job.policy().activation_checkpointing();
  memory.kept = of_patches(vision.patch_values() +
                           (recompute ? (vision.layers + 1) * hidden
                                      : vision.layers * layer + vision.levels() * 4 * hidden));
  const int64_t backward = working + (recompute ? layer : 0);
  memory.in_training = table + of_patches(std::max(backward, input - vision.patch_values()));
  return memory;
}

}  // namespace rankherd
