// This file locates each weight in a model folder's safetensors files, and reads parts of them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "models/layout/weight_layout.h"
#include "storage/safetensors.h"

namespace rankherd {

struct TensorInFile {
  std::filesystem::path file;
  // The position of the tensor's data, in bytes from the start of the file.
  int64_t offset = 0;
  int64_t bytes = 0;
  StoredType type = StoredType::kF32;
  std::vector<int64_t> shape;
  // The part of the model's tensor that this entry holds. If `transposed` is true, the file stores
  // that part in column-major order.
  Box box = {};
  bool transposed = false;
};

absl::StatusOr<std::set<std::filesystem::path>> ListWeightFiles(
    const std::filesystem::path& folder);

// LocatedWeights maps the name of each tensor of a layout to the file entries that make it up. Only
// stacked experts can have more than one entry.
using LocatedWeights = std::multimap<std::string, TensorInFile>;
// Locates every tensor of `layout` in `folder`. Returns INVALID_ARGUMENT if a tensor is missing,
// truncated or of the wrong shape, or if the files have a tensor that the model does not. A
// value head that starts at zero is not located.
absl::StatusOr<LocatedWeights> LocateWeights(const std::filesystem::path& folder,
                                             const WeightLayout& layout);
// Works like LocateWeights(), for the adapters of `layout` in a PEFT folder.
absl::StatusOr<LocatedWeights> LocateAdapters(const std::filesystem::path& folder,
                                              const WeightLayout& layout);

// Returns the tensors in `folder` that the model does not compute with, by their names in the
// files.
absl::StatusOr<LocatedWeights> LocateUnused(const std::filesystem::path& folder,
                                            const ModelConfig& config);

// Reads `box` of the tensor `name` into `values`, row by row, and converts it to fp32. It reads all
// stored elements between the box's corners, so it suits boxes of whole rows.
absl::Status ReadBox(const LocatedWeights& located, const std::string& name, const Box& box,
                     std::span<float> values);

}  // namespace rankherd
