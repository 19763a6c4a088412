// This file provides integer division and rounding for values that are not negative.
#pragma once

#include <cstdint>

namespace rankherd {

constexpr int64_t DivideUp(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

constexpr int64_t RoundUp(int64_t value, int64_t multiple) {
  return DivideUp(value, multiple) * multiple;
}

}  // namespace rankherd
