// This file has GELU's tanh approximation in the form that the fused kernels use, which is
// x * sigmoid(kGeluLinear * x + kGeluCubic * x^3).
#pragma once

namespace rankherd {

inline constexpr float kGeluLinear = 1.5957691216F;  // 2 * sqrt(2 / pi)
inline constexpr float kGeluCubic = 0.044715F * kGeluLinear;

}  // namespace rankherd
