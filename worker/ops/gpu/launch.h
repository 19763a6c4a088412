// This file passes tensors to rankherd's own GPU kernels, and launches those.
#pragma once

#include "collectives/torch.h"
#include "worker/ops/dispatch.h"
#include "worker/ops/gpu/kernels.h"

namespace rankherd::gpu {

// Both take a tensor of up to three axes, the last of which is contiguous. A matrix has one head,
// and a vector is one row. An undefined tensor gives an undefined array.
Array Input(const at::Tensor& tensor);
Array Output(const at::Tensor& tensor);

Memory MemoryOf(const at::Tensor& tensor, bool is_output);

// `tensor` must be contiguous or undefined.
template <class T>
List<T> ListOf(const at::Tensor& tensor, bool is_output = false) {
  TORCH_INTERNAL_ASSERT(!tensor.defined() || tensor.is_contiguous());
  TORCH_INTERNAL_ASSERT(!tensor.defined() || tensor.element_size() == alignof(T));
  return {MemoryOf(tensor, is_output)};
}

// Launches `kernel` on the current stream. `work` is the number of threads that a block could use.
void Launch(const Kernel& kernel, int64_t blocks, int64_t work);

// Returns the launcher for tensors on a GPU, or null if this build has no CUDA.
const Launcher* CudaLauncher();

struct Launcher {
  // The kernels are used for the tensors on this kind of device.
  at::DeviceType device;
  void (*launch)(const Kernel& kernel, Grid grid);
};

}  // namespace rankherd::gpu
