// What differs between the CPU and CUDA, apart from collectives.
#pragma once

#include <cstdint>
#include <string>

#include "collectives/torch.h"

namespace rankherd {

// Makes "cpu" or "cuda:N" this thread's device.
at::Device UseDevice(const std::string& name);

// Names the libraries that the device is used through, with their versions.
std::string LibrariesFor(at::Device device);

// Reports progress now, and on CUDA again when the device has done what is enqueued so far. The
// host may by then have run far ahead, and be blocked.
void ReportProgressOn(at::Device device);

// Gives what LibTorch has freed back to the device, where NCCL and tensors of other sizes can have
// it.
void ReleaseFreedMemory(at::Device device);

// Installed, not free, so that what is derived from it does not depend on timing.
int64_t TotalMemory(at::Device device);

// Copies a contiguous range of numbers into a 1-D tensor with `options`, without waiting for the
// device. CUDA has taken pageable memory into its own buffer by the time it returns.
template <class Range>
at::Tensor ToTensor(const Range& values, at::TensorOptions options) {
  return at::tensor(at::ArrayRef(values.data(), values.size())).to(options, /*non_blocking=*/true);
}

template <class Range>
at::Tensor ToIndex(const Range& values, at::Device device) {
  return ToTensor(values, at::TensorOptions(device).dtype(at::kLong));
}

}  // namespace rankherd
