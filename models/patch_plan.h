// The order in which a vision tower has the patches of some images, and where each of them lies.
//
// Images follow each other, and within one its windows do, so that both are runs to attend within.
// A token's patches are always together.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "batch/batch_images.h"
#include "models/model_config.h"

namespace rankherd {

struct PatchPlan {
  // For each token in the tower's order, its index as the images have their tokens, row by row.
  std::vector<int64_t> tokens = {};
  // Of each patch.
  std::vector<int64_t> rows = {};
  std::vector<int64_t> columns = {};
  // Run i has the patches [bounds[i], bounds[i + 1]).
  std::vector<int32_t> image_bounds = {0};
  std::vector<int32_t> window_bounds = {0};
  // With a table of positions: the four entries around each patch, and their weights.
  std::vector<int64_t> corners = {};
  std::vector<float> corner_weights = {};
};

PatchPlan PlanPatches(std::span<const wire::Image* const> images, const VisionConfig& vision);

}  // namespace rankherd
