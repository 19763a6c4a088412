// Finds each weight in a folder's safetensors files, without loading them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "models/layout/weight_layout.h"

namespace rankherd {

enum class StoredType : uint8_t { kF32, kF16, kBf16 };

struct TensorInFile {
  std::filesystem::path file;
  // From the start of the file.
  int64_t offset = 0;
  int64_t bytes = 0;
  StoredType type = StoredType::kF32;
  std::vector<int64_t> shape;
  // What it is of the model's tensor. If `transposed`, the file has that column after column.
  Box box = {};
  bool transposed = false;
};

absl::StatusOr<std::set<std::filesystem::path>> ListWeightFiles(
    const std::filesystem::path& folder);

// By the names of exactly the tensors of `layout`, the parts that make up each: one, unless it is
// experts. One that is missing, cut off, of another shape or unaccounted for is INVALID_ARGUMENT.
using LocatedWeights = std::multimap<std::string, TensorInFile>;
absl::StatusOr<LocatedWeights> LocateWeights(const std::filesystem::path& folder,
                                             const WeightLayout& layout);

}  // namespace rankherd
