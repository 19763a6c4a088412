// This file copies numbers from the host's containers into tensors.
#pragma once

#include "collectives/torch.h"

namespace rankherd {

// Copies a contiguous range of numbers into a 1-D tensor with `options`, without waiting for the
// device. That is safe, because CUDA copies pageable memory to its own buffer before it returns.
template <class Range>
at::Tensor ToTensor(const Range& values, at::TensorOptions options) {
  return at::tensor(at::ArrayRef(values.data(), values.size())).to(options, /*non_blocking=*/true);
}

template <class Range>
at::Tensor ToIndex(const Range& values, at::Device device) {
  return ToTensor(values, at::TensorOptions(device).dtype(at::kLong));
}

}  // namespace rankherd
