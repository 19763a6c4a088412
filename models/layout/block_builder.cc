#include "models/layout/block_builder.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/math.h"

namespace rankherd {

BlockBuilder::BlockBuilder(WeightLayout& layout, BlockLayout block, std::string prefix)
    : layout_(layout), block_(std::move(block)), prefix_(std::move(prefix)) {
  const Partition& partition = layout.partition;
  block_.ways = block_.kind == BlockLayout::Kind::kExperts ? partition.expert_ways() : partition.tp;
  block_.replicas = partition.stage_ranks() / block_.ways;
  if (layout.config.lora && !block_.is_adapter) block_.frozen = true;
}

void BlockBuilder::Linear(Param weight, const std::vector<Module>& modules, Dimension columns) {
  AddProjection(weight, modules, columns);
  Weight(weight, modules, columns);
}

void BlockBuilder::Linear(Param weight, Param bias, bool has_bias,
                          const std::vector<Module>& modules, Dimension columns) {
  Linear(weight, modules, columns);
  if (has_bias) Bias(bias, modules);
}

void BlockBuilder::Experts(Param id, std::string_view name, int64_t count, Dimension rows,
                           Dimension columns) {
  AddProjection(id, {{name, rows}}, columns);
  Stack(id, {{name, rows}}, "", columns);
  Reshape({count, rows.whole / count, columns.whole});
  layout_.tensors.back().is_experts = true;
}

void BlockBuilder::Constant(Param id, std::string_view name, int64_t size) {
  constants_.push_back({layout_.blocks.size(), id, absl::StrCat(prefix_, name), size});
}

void BlockBuilder::Reshape(const std::vector<int64_t>& shape) {
  if (!layout_.tensors.back().fused) layout_.tensors.back().shape = shape;
  for (auto part = layout_.tensors.rbegin(); part != layout_.tensors.rend(); ++part) {
    std::optional<ShardedTensor::Fused>& fused = part->fused;
    if (fused) fused->shape = shape;
    if (!fused || fused->first_row == 0) break;
  }
}

void BlockBuilder::AddProjection(Param id, const std::vector<Module>& modules, Dimension columns) {
  projections_.push_back(
      {layout_.blocks.size(), id, static_cast<int>(layout_.tensors.size()), modules, columns});
}

void BlockBuilder::Finish() {
  block_.elements = RoundUp(block_.elements, kAlignment * block_.replicas);
  layout_.blocks.push_back(std::move(block_));
}

void BlockBuilder::Stack(Param id, const std::vector<Module>& modules, std::string_view suffix,
                         std::optional<Dimension> matrix_columns) {
  const Dimension columns = matrix_columns.value_or(Whole(1));
  const auto shape = [&](int64_t height, int64_t width) {
    return matrix_columns ? std::vector{height, width} : std::vector{height};
  };
  const int64_t start = RoundUp(block_.elements, kAlignment);
  block_.elements = start;
  for (const auto& [module, parts] : modules) {
    const std::string name = absl::StrCat(prefix_, module, suffix);
    int64_t all_rows = 0;
    for (const Dimension& rows : parts) all_rows += rows.whole;
    int64_t first_row = 0;
    for (const Dimension& rows : parts) {
      const Slice slice = {.tensor = static_cast<int>(layout_.tensors.size()),
                           .box = Intersection({rows.first, rows.size, columns.first, columns.size},
                                               {0, rows.whole, 0, columns.whole}),
                           .buffer = static_cast<int>(layout_.blocks.size()),
                           .offset = block_.elements,
                           .stride = columns.size};
      layout_.tensors.push_back({.name = name,
                                 .shape = shape(rows.whole, columns.whole),
                                 .slice = slice,
                                 .copies = std::min(rows.copies, columns.copies)});
      if (parts.size() > 1) {
        ShardedTensor& part = layout_.tensors.back();
        absl::StrAppend(&part.name, "[", first_row, ":", first_row + rows.whole, "]");
        part.fused = {name, shape(all_rows, columns.whole), first_row};
      }
      first_row += rows.whole;
      block_.elements += rows.size * columns.size;
    }
  }
  block_.parameters.push_back(
      {id, start, shape((block_.elements - start) / columns.size, columns.size)});
}

}  // namespace rankherd
