#include "worker/checkpoint/adapters.h"

#include <cmath>

#include "common/random.h"
#include "common/status.h"
#include "rankherd/progress.h"
#include "storage/adapter_folder.h"

namespace rankherd {
namespace {

// Returns `box` of a matrix whose elements are uniform within ±1 / sqrt(the matrix's width).
at::Tensor RandomBox(const ShardedTensor& tensor, const Box& box, uint64_t seed) {
  const int64_t width = tensor.whole().columns;
  const double bound = 1 / std::sqrt(static_cast<double>(width));
  const at::Tensor values = at::empty({box.rows, box.columns}, at::kFloat);
  float* next = values.mutable_data_ptr<float>();
  for (int64_t row = box.row; row < box.row + box.rows; ++row) {
    for (int64_t column = box.column; column < box.column + box.columns; ++column) {
      const double unit = RandomUnit({seed, static_cast<uint64_t>(tensor.slice.tensor),
                                      static_cast<uint64_t>(row * width + column)});
      *next++ = static_cast<float>((2 * unit - 1) * bound);
    }
  }
  return values;
}

}  // namespace

absl::Status InitializeAdapters(const Weights& weights, const wire::AdapterStart& start) {
  const WeightLayout& layout = *weights.layout;
  LocatedWeights saved;
  if (!start.folder().empty()) {
    RH_ASSIGN(saved, LocateAdapters(start.folder(), layout));
  }
  for (const Slice& slice : layout.HeldSlices()) {
    if (!layout.blocks[slice.buffer].is_adapter) continue;
    ReportProgress();
    const ShardedTensor& tensor = layout.tensors[slice.tensor];
    const Box& box = slice.box;
    const at::Tensor target = ViewOf(weights.blocks, slice);
    if (!saved.empty()) {
      RH_ASSIGN(std::vector<float> whole, ReadAdapter(saved, tensor));
      target.copy_(at::from_blob(whole.data(), {tensor.whole().rows, tensor.whole().columns})
                       .narrow(0, box.row, box.rows)
                       .narrow(1, box.column, box.columns));
    } else if (tensor.name.ends_with("lora_A.weight")) {
      target.copy_(RandomBox(tensor, box, start.seed()));
    }
  }
  return absl::OkStatus();
}

}  // namespace rankherd
