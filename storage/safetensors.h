// This file builds the header of a safetensors file of fp32 tensors.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace rankherd {

struct NamedShape {
  std::string name;
  std::vector<int64_t> shape;
};

// Returns the bytes that precede the data in a safetensors file. The data of `tensors` must follow
// in the given order, with no gaps.
std::string SafetensorsHeader(const std::vector<NamedShape>& tensors);

// Returns whether no value is a NaN or an infinity. Weights must pass this check to be saved.
bool AllFinite(std::span<const float> values);

}  // namespace rankherd
