// SideCopier reads tensors from a background thread, beside whatever the device computes.
#pragma once

#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "worker/memory/host_memory.h"

struct CUstream_st;

namespace rankherd {

// Use each copier on one thread at a time. It starts no kernel and calls no ReportProgress().
class SideCopier {
 public:
  // On a GPU, this creates a stream and a pinned buffer.
  SideCopier(at::Device device, HostMemory& host);

  // Returns the values of the contiguous fp32 `tensor` from index `first` on, or as many of them as
  // one copy takes. They are valid until the next call. All writes to `tensor` must have finished.
  absl::StatusOr<std::span<const float>> Read(const at::Tensor& tensor, int64_t first) const;

 private:
  at::Device device_;
  at::Tensor staging_;
  CUstream_st* stream_ = nullptr;
};

}  // namespace rankherd
