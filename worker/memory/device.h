// This file hides the differences between the CPU and CUDA, apart from collectives.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "collectives/backend.h"

namespace rankherd {

// Makes `name`, which is "cpu" or "cuda:N", this thread's device, and configures LibTorch for it.
// On a GPU, the first call also compares rankherd's own kernels with ATen, and turns them on if
// they agree.
at::Device UseDevice(const std::string& name);

// Logs that this process does without `what`, because of `fault` in a trial on its GPU.
void WarnOfGpuFault(const absl::Status& fault, std::string_view what);
// Returns the latest such warning, or an empty string.
const std::string& GpuWarning();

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

// Returns `values`, which are on the host, in memory that `device` can copy from later on. A copy
// from there never makes the host wait for the kernels ahead of it.
at::Tensor StagedFor(at::Device device, const at::Tensor& values);

// A Download copies a tensor to the host. Waiting for it does not wait for the kernels that were
// enqueued after it.
class Download {
 public:
  explicit Download(const at::Tensor& tensor);
  const at::Tensor& Get() const;

 private:
  at::Tensor copy_;
  std::unique_ptr<StreamEvent> arrival_;
};

}  // namespace rankherd
