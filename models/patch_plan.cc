#include "models/patch_plan.h"

#include <algorithm>
#include <array>
#include <utility>

namespace rankherd {
namespace {

// Interpolates linearly along one axis of the position table. Returns the two rows (or columns)
// around patch `index` of `count`, with their weights. The first and last patches lie on the
// table's edges, as with PyTorch's align_corners=True.
std::array<std::pair<int64_t, double>, 2> TableLinesAround(int64_t index, int64_t count,
                                                           int64_t side) {
  const int64_t steps = std::max<int64_t>(1, count - 1);
  const int64_t before = index * (side - 1) / steps;
  const double beyond =
      static_cast<double>(index * (side - 1) % steps) / static_cast<double>(steps);
  return {{{before, 1 - beyond}, {std::min(before + 1, side - 1), beyond}}};
}

void AddPatchesOfToken(const wire::Image& image, int64_t token_row, int64_t token_column,
                       const VisionConfig& vision, PatchPlan& plan) {
  const int64_t merge = vision.merge;
  const int64_t side = vision.table_side;
  for (int64_t patch = 0; patch < merge * merge; ++patch) {
    const int64_t row = plan.rows.emplace_back(token_row * merge + patch / merge);
    const int64_t column = plan.columns.emplace_back(token_column * merge + patch % merge);
    if (side == 0) continue;
    for (const auto& [y, y_weight] : TableLinesAround(row, image.rows() * merge, side)) {
      for (const auto& [x, x_weight] : TableLinesAround(column, image.columns() * merge, side)) {
        plan.corners.push_back(y * side + x);
        plan.corner_weights.push_back(static_cast<float>(y_weight * x_weight));
      }
    }
  }
}

}  // namespace

PatchPlan PlanPatches(std::span<const wire::Image* const> images, const VisionConfig& vision) {
  PatchPlan plan;
  for (const wire::Image* image : images) {
    const int64_t first = std::ssize(plan.tokens);
    const int64_t rows = image->rows();
    const int64_t columns = image->columns();
    const int64_t window = vision.window > 0 ? vision.window : std::max(rows, columns);
    for (int64_t top = 0; top < rows; top += window) {
      for (int64_t left = 0; left < columns; left += window) {
        for (int64_t row = top; row < std::min(top + window, rows); ++row) {
          for (int64_t column = left; column < std::min(left + window, columns); ++column) {
            plan.tokens.push_back(first + row * columns + column);
            AddPatchesOfToken(*image, row, column, vision, plan);
          }
        }
        plan.window_bounds.push_back(static_cast<int32_t>(plan.rows.size()));
      }
    }
    plan.image_bounds.push_back(static_cast<int32_t>(plan.rows.size()));
  }
  return plan;
}

}  // namespace rankherd
