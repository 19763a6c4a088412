// This file orders the patches of some images for the vision tower, and gives each its position.
//
// Patches are grouped by image, and within an image by attention window, so that every image and
// every window is a contiguous range for attention. The patches of one token are always adjacent.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "batch/batch_images.h"
#include "models/model_config.h"

namespace rankherd {

struct PatchPlan {
  // For each token in the tower's window order, its index in the decoder's order, which is image by
  // image and row by row.
  std::vector<int64_t> tokens = {};
  // The row and the column of each patch within its image.
  std::vector<int64_t> rows = {};
  std::vector<int64_t> columns = {};
  // Image or window i has the patches [bounds[i], bounds[i + 1]), as in FlashAttention's
  // cu_seqlens.
  std::vector<int32_t> image_bounds = {0};
  std::vector<int32_t> window_bounds = {0};
  // The four entries of the learned position table around each patch, and their weights for
  // bilinear interpolation. Both are empty if the tower has no such table.
  std::vector<int64_t> corners = {};
  std::vector<float> corner_weights = {};
};

PatchPlan PlanPatches(std::span<const wire::Image* const> images, const VisionConfig& vision);

}  // namespace rankherd
