// The spellings under which transformers has saved a model's tensors.
#pragma once

#include <string>
#include <vector>

#include "models/layout/weight_layout.h"

namespace rankherd {

// An entry of a safetensors file, and the box of one of the model's tensors that it is.
struct SavedTensor {
  std::string name;
  std::vector<int64_t> shape;
  int tensor = 0;
  Box box = {};
  // It is stacked experts, each of whose matrices lies column after column.
  bool transposed = false;
};

SavedTensor SavedWhole(const ShardedTensor& tensor);
SavedTensor SavedTransposed(const ShardedTensor& experts);

// Stacked experts as a gate_proj, an up_proj and a down_proj for each, in the order of their rows.
std::vector<SavedTensor> SavedApart(const ShardedTensor& experts);

// What an export has, in the order of the model's tensors.
std::vector<SavedTensor> ExportedTensors(const WeightLayout& layout);

// A vision-language model's parts have been saved under "model." and beside it. This gives `name`
// as the layout has it.
std::string WithUsualPrefix(const std::string& name, const ModelConfig& config);

}  // namespace rankherd
