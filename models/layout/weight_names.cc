#include "models/layout/weight_names.h"

#include <algorithm>
#include <string_view>

#include "absl/strings/str_cat.h"

namespace rankherd {

namespace {

// Appends `entry`, or joins it to the last one if both are parts of one fused tensor.
void AddEntry(SavedTensor entry, std::vector<SavedTensor>& entries) {
  if (entries.empty() || entries.back().name != entry.name)
    return entries.push_back(std::move(entry));
  entries.back().parts.push_back(entry.parts.front());
}

}  // namespace

SavedTensor SavedWhole(const ShardedTensor& tensor) {
  const std::vector<Slice> parts = {{.tensor = tensor.slice.tensor, .box = tensor.whole()}};
  if (tensor.fused) return {tensor.fused->name, tensor.fused->shape, parts};
  return {tensor.name, tensor.shape, parts};
}

SavedTensor SavedTransposed(const ShardedTensor& experts) {
  SavedTensor saved = SavedWhole(experts);
  std::swap(saved.shape[1], saved.shape[2]);
  saved.transposed = true;
  return saved;
}

std::vector<SavedTensor> SavedAdapters(const WeightLayout& layout) {
  std::vector<SavedTensor> saved;
  for (const ShardedTensor& factor : layout.adapter_tensors()) {
    AddEntry(SavedWhole(factor), saved);
    if (factor.is_experts)
      saved.back().shape = {factor.shape[1], factor.shape[2] * factor.shape[0]};
  }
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
                       {{.tensor = experts.slice.tensor, .box = box}}});
      box.row += box.rows;
    }
  }
  return parts;
}

std::vector<SavedTensor> ExportedTensors(const WeightLayout& layout) {
  // transformers 4 needs stacked experts transposed. transformers 5 detects the transposition from
  // the shape, which is impossible for square matrices. So nothing is transposed if any is square.
  using Experts = FileConventions::Experts;
  const Experts form = layout.config.files.experts;
  const bool transposed =
      form == Experts::kStackedInputsFirst &&
      std::ranges::none_of(layout.model_tensors(), [](const ShardedTensor& tensor) {
        return tensor.is_experts && tensor.shape[1] == tensor.shape[2];
      });
  std::vector<SavedTensor> saved;
  for (const ShardedTensor& tensor : layout.model_tensors()) {
    if (tensor.is_experts && form == Experts::kApart) {
      std::ranges::move(SavedApart(tensor), std::back_inserter(saved));
    } else {
      AddEntry(tensor.is_experts && transposed ? SavedTransposed(tensor) : SavedWhole(tensor),
               saved);
    }
  }
  return saved;
}

std::string WithUsualPrefix(const std::string& name, const ModelConfig& config) {
  for (const std::string_view prefix : {"model.visual.", "visual."}) {
    if (config.vision && name.starts_with(prefix))
      return config.vision->prefix + name.substr(prefix.size());
  }
  // transformers can load Qwen3.5 without its tower, and PEFT then saves adapters under such names.
  if (constexpr std::string_view kPeft = "base_model.model.model.";
      config.files.is_multimodal && name.starts_with(absl::StrCat(kPeft, "layers.")))
    return absl::StrCat(kPeft, "language_model.", name.substr(kPeft.size()));
  if (name == "language_model.lm_head.weight") return "lm_head.weight";
  for (const std::string_view prefix :
       {"model.language_model.", "language_model.model.", "model."}) {
    if (name.starts_with(prefix)) return config.files.prefix + name.substr(prefix.size());
  }
  return name;
}

}  // namespace rankherd
