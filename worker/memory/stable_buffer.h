// A StableBuffer is GPU memory that can be freed and allocated again at the same address, so that
// CUDA graphs which refer to it stay valid. It uses CUDA's virtual memory management.
#pragma once

#include <cstdint>

#include "collectives/torch.h"

namespace rankherd {

class StableBuffer {
 public:
  // Returns the bytes that all buffers of this process have allocated. LibTorch's allocator does
  // not count them.
  static int64_t AllocatedBytes();

  // Reserves addresses for up to `max_bytes` on a CUDA device, but no memory.
  StableBuffer(at::Device device, int64_t max_bytes);
  StableBuffer(const StableBuffer&) = delete;
  ~StableBuffer();

  // Replaces the buffer's memory, and returns it as an uninitialized tensor. That tensor may be
  // used only until the next call of either method.
  at::Tensor Allocate(at::IntArrayRef sizes, at::ScalarType type);
  void Free();

 private:
  const at::Device device_;
  // These have the driver's types CUdeviceptr, CUmemGenericAllocationHandle and size_t.
  unsigned long long address_ = 0;  // NOLINT(google-runtime-int)
  unsigned long long handle_ = 0;   // NOLINT(google-runtime-int)
  size_t granularity_ = 0;
  size_t reserved_ = 0;
  size_t allocated_ = 0;
};

}  // namespace rankherd
