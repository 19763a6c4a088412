// This file hides the differences between the CPU and CUDA, apart from collectives.
#pragma once

#include <cstdint>
#include <string>

#include "collectives/torch.h"

namespace rankherd {

// Makes `name`, which is "cpu" or "cuda:N", this thread's device, and configures LibTorch for it.
at::Device UseDevice(const std::string& name);

// Returns the names and versions of the libraries that drive `device`.
std::string LibrariesFor(at::Device device);

// Tells hang detection that the worker is making progress. On CUDA, progress is reported again when
// the device finishes the work enqueued so far, because by then the host may have run far ahead and
// be blocked.
void ReportProgressOn(at::Device device);

// Empties LibTorch's caching allocator, so that NCCL and tensors of other sizes can use the memory.
void ReleaseFreedMemory(at::Device device);

// Returns the device's total memory in bytes. Sizes are derived from this and not from the free
// memory, so that they do not depend on timing.
int64_t TotalMemory(at::Device device);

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
