#include "models/layout/weight_names.h"

#include <algorithm>
#include <string_view>

#include "absl/strings/str_cat.h"

namespace rankherd {

SavedTensor SavedWhole(const ShardedTensor& tensor) {
  return {tensor.name, tensor.shape, tensor.slice.tensor, tensor.whole()};
}

SavedTensor SavedTransposed(const ShardedTensor& experts) {
  SavedTensor saved = SavedWhole(experts);
  std::swap(saved.shape[1], saved.shape[2]);
  saved.transposed = true;
  return saved;
}

SavedTensor SavedAdapter(const ShardedTensor& factor) {
  SavedTensor saved = SavedWhole(factor);
  if (factor.is_experts()) saved.shape = {factor.shape[1], factor.shape[2] * factor.shape[0]};
  return saved;
}

std::vector<SavedTensor> SavedApart(const ShardedTensor& experts) {
  const std::string stem = experts.name.substr(0, experts.name.rfind('.') + 1);
  const std::vector<std::string_view> modules =
      experts.name.ends_with("down_proj") ? std::vector<std::string_view>{"down_proj"}
                                          : std::vector<std::string_view>{"gate_proj", "up_proj"};
  Box box = {.rows = experts.shape[1] / std::ssize(modules), .columns = experts.shape[2]};
  std::vector<SavedTensor> parts;
  for (int64_t expert = 0; expert < experts.shape[0]; ++expert) {
    for (const std::string_view module : modules) {
      parts.push_back({absl::StrCat(stem, expert, ".", module, ".weight"),
                       {box.rows, box.columns},
                       experts.slice.tensor,
                       box});
      box.row += box.rows;
    }
  }
  return parts;
}

std::vector<SavedTensor> ExportedTensors(const WeightLayout& layout) {
  // transformers 4 needs stacked experts transposed. transformers 5 detects the transposition from
  // the shape, which is impossible for square matrices. So nothing is transposed if any is square.
  const bool transposed =
      std::ranges::none_of(layout.model_tensors(), [](const ShardedTensor& tensor) {
        return tensor.is_experts() && tensor.shape[1] == tensor.shape[2];
      });
  std::vector<SavedTensor> saved;
  for (const ShardedTensor& tensor : layout.model_tensors()) {
    if (tensor.is_experts() && layout.config.experts.saved_apart) {
      std::ranges::move(SavedApart(tensor), std::back_inserter(saved));
    } else {
      saved.push_back(tensor.is_experts() && transposed ? SavedTransposed(tensor)
                                                        : SavedWhole(tensor));
    }
  }
  return saved;
}

std::string WithUsualPrefix(const std::string& name, const ModelConfig& config) {
  if (!config.vision) return name;
  for (const std::string_view prefix : {"model.visual.", "visual."}) {
    if (name.starts_with(prefix)) return config.vision->prefix + name.substr(prefix.size());
  }
  for (const std::string_view prefix : {"model.language_model.", "model."}) {
    if (name.starts_with(prefix)) return config.prefix + name.substr(prefix.size());
  }
  return name;
}

}  // namespace rankherd
