// This file maps a model's tensors to the names and shapes under which transformers saves them.
#pragma once

#include <string>
#include <vector>

#include "models/layout/weight_layout.h"

namespace rankherd {

// A SavedTensor is an entry of a safetensors file. It holds the boxes of `parts`, one after
// another. Only a fused tensor has several.
struct SavedTensor {
  std::string name;
  std::vector<int64_t> shape;
  std::vector<Slice> parts = {};
  // Whether the entry holds stacked experts with each expert's matrix transposed.
  bool transposed = false;
};

// For a part of a fused tensor, the result has the name and the shape of the whole.
SavedTensor SavedWhole(const ShardedTensor& tensor);
SavedTensor SavedTransposed(const ShardedTensor& experts);

// Returns the entries of a PEFT file. PEFT saves the factor B of stacked experts, [experts, rows,
// rank], with the experts as its last axis, and then flattens its last two axes.
std::vector<SavedTensor> SavedAdapters(const WeightLayout& layout);

// Splits stacked experts into one entry for each expert's gate_proj and up_proj, or for each
// expert's down_proj. The entries are in the order of their rows.
std::vector<SavedTensor> SavedApart(const ShardedTensor& experts);

// Returns the entries that an export writes, in the order of the model's tensors.
std::vector<SavedTensor> ExportedTensors(const WeightLayout& layout);

// Returns `name` with the prefix that the layout uses. Versions of transformers differ in where
// they save the tower and the decoder of a multimodal model.
std::string WithUsualPrefix(const std::string& name, const ModelConfig& config);

}  // namespace rankherd
