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

void BlockBuilder::Linear(Param weight, Param bias, bool has_bias,
                          const std::vector<Module>& modules, Dimension columns) {
  AddProjection(weight, modules, columns);
  Weight(weight, modules, columns);
  if (has_bias) Bias(bias, modules);
}

void BlockBuilder::Flattened(Param id, std::string_view name, std::vector<int64_t> shape,
                             Dimension rows, Dimension columns) {
  AddProjection(id, {{name, rows}}, columns);
  Stack(id, {{name, rows}}, "", columns);
  layout_.tensors.back().shape = std::move(shape);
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
  for (const auto& [name, rows] : modules) {
    const Slice slice = {.tensor = static_cast<int>(layout_.tensors.size()),
                         .box = Intersection({rows.first, rows.size, columns.first, columns.size},
                                             {0, rows.whole, 0, columns.whole}),
                         .buffer = static_cast<int>(layout_.blocks.size()),
                         .offset = block_.elements,
                         .stride = columns.size};
    layout_.tensors.push_back({.name = absl::StrCat(prefix_, name, suffix),
                               .shape = shape(rows.whole, columns.whole),
                               .slice = slice,
                               .copies = std::min(rows.copies, columns.copies)});
    block_.elements += rows.size * columns.size;
  }
  block_.parameters.push_back(
      {id, start, shape((block_.elements - start) / columns.size, columns.size)});
}

}  // namespace rankherd
