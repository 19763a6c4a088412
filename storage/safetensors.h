// This file writes the parts of a safetensors file.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "common/file.h"

namespace rankherd {

enum class StoredType : uint8_t { kF32, kF16, kBf16 };

inline int64_t SizeOfElement(StoredType type) { return type == StoredType::kF32 ? 4 : 2; }

struct NamedShape {
  std::string name;
  std::vector<int64_t> shape;
  StoredType type = StoredType::kF32;
};

// Returns the bytes that precede the data in a safetensors file. The data of `tensors` must follow
// in the given order, with no gaps.
std::string SafetensorsHeader(const std::vector<NamedShape>& tensors);

// Appends `values` to `file`. In bf16, each is rounded to the nearest value, with ties to even.
absl::Status WriteValues(const File& file, std::span<const float> values, bool bf16);

// Returns whether no value is a NaN or an infinity. Weights must pass this check to be saved.
bool AllFinite(std::span<const float> values);

}  // namespace rankherd
