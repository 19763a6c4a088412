// This file maps a model's tensors to the names and shapes under which transformers saves them.
#pragma once

#include <string>
#include <vector>

#include "models/layout/weight_layout.h"

namespace rankherd {

// A SavedTensor is an entry of a safetensors file. It holds `box` of the model's tensor with the
// index `tensor`.
struct SavedTensor {
  std::string name;
  std::vector<int64_t> shape;
  int tensor = 0;
  Box box = {};
  // Whether the entry holds stacked experts with each expert's matrix transposed.
  bool transposed = false;
};

SavedTensor SavedWhole(const ShardedTensor& tensor);
SavedTensor SavedTransposed(const ShardedTensor& experts);

// PEFT saves the factor B of stacked experts, [experts, rows, rank], with the experts as its last
// axis, and then flattens its last two axes.
SavedTensor SavedAdapter(const ShardedTensor& factor);

// Splits stacked experts into one entry for each expert's gate_proj and up_proj, or for each
// expert's down_proj. The entries are in the order of their rows.
std::vector<SavedTensor> SavedApart(const ShardedTensor& experts);

// Returns the entries that an export writes, in the order of the model's tensors.
std::vector<SavedTensor> ExportedTensors(const WeightLayout& layout);

// Returns `name` with the prefix that the layout uses. Versions of transformers differ in whether a
// vision-language model's tower and decoder are both saved under "model.".
std::string WithUsualPrefix(const std::string& name, const ModelConfig& config);

}  // namespace rankherd
