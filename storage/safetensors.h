// The start of a safetensors file of fp32 tensors.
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

// All that comes before the data of `tensors`, which follow it in this order with no gaps.
std::string SafetensorsHeader(const std::vector<NamedShape>& tensors);

// No file of weights may have a value for which this is false.
bool AllFinite(std::span<const float> values);

}  // namespace rankherd
