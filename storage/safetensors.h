// This file writes the parts of a safetensors file whose tensors are all fp32, or all bf16.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "common/file.h"

namespace rankherd {

struct NamedShape {
  std::string name;
  std::vector<int64_t> shape;
};

// Returns the bytes that precede the data in a safetensors file. The data of `tensors` must follow
// in the given order, with no gaps.
std::string SafetensorsHeader(const std::vector<NamedShape>& tensors, bool bf16 = false);

// Appends `values` to `file`. In bf16, each is rounded to the nearest value, with ties to even.
absl::Status WriteValues(const File& file, std::span<const float> values, bool bf16);

// Returns whether no value is a NaN or an infinity. Weights must pass this check to be saved.
bool AllFinite(std::span<const float> values);

}  // namespace rankherd
