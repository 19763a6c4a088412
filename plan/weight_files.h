// Finds each weight in a folder's safetensors files, without loading them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "plan/weight_layout.h"

namespace rankherd {

enum class StoredType : uint8_t { kF32, kF16, kBf16 };

struct TensorInFile {
  std::filesystem::path file;
  // From the start of the file.
  int64_t offset = 0;
  int64_t bytes = 0;
  StoredType type = StoredType::kF32;
  std::vector<int64_t> shape;
};

// By name, exactly the tensors of `layout`. One that is missing, cut off, of another shape
// or unaccounted for is INVALID_ARGUMENT.
absl::StatusOr<std::map<std::string, TensorInFile>> LocateWeights(
    const std::filesystem::path& folder, const WeightLayout& layout);

}  // namespace rankherd
