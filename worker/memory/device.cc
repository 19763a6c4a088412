#include "worker/memory/device.h"

#include <torch/csrc/api/include/torch/version.h>

#include "collectives/device.h"
#include "collectives/watchdog.h"
#include "common/os/memory_limit.h"
#include "rankherd/progress.h"
#include "runtime/exception.h"
#include "worker/memory/host_allocator.h"

#if RANKHERD_WITH_CUDA
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>
#include <cuda_runtime_api.h>

#include "collectives/cuda_event.h"
#include "collectives/nccl_api.h"
#endif

namespace rankherd {

at::Device UseDevice(const std::string& name) {
  const at::Device device = OpenDevice(name);
  if (device.is_cpu()) UseHostAllocator();
  if (device.is_cuda()) {
    // cuDNN's attention builds a plan for each new shape, and here shapes hardly ever repeat.
    at::globalContext().setSDPUseCuDNN(false);
    // NVIDIA's container images enable TF32, which would cut fp32 matmuls to 10 bits of mantissa.
    at::globalContext().setAllowTF32CuBLAS(false);
  }
  return device;
}

std::string LibrariesFor([[maybe_unused]] at::Device device) {
#if RANKHERD_WITH_CUDA
  if (device.is_cuda()) return "LibTorch " TORCH_VERSION ", NCCL " + NcclVersion();
#endif
  return "LibTorch " TORCH_VERSION;
}

void ReportProgressOn([[maybe_unused]] at::Device device) {
  ReportProgress();
#if RANKHERD_WITH_CUDA
  if (device.is_cuda()) {
    Watchdog::Get().Follow(
        ValueOrThrow(CudaEvent::RecordOn(c10::cuda::getCurrentCUDAStream(device.index()))));
  }
#endif
}

void ReleaseFreedMemory([[maybe_unused]] at::Device device) {
#if RANKHERD_WITH_CUDA
  if (device.is_cuda()) c10::cuda::CUDACachingAllocator::emptyCache();
#endif
}

int64_t TotalMemory([[maybe_unused]] at::Device device) {
#if RANKHERD_WITH_CUDA
  if (device.is_cuda()) {
    cudaDeviceProp properties = {};
    C10_CUDA_CHECK(cudaGetDeviceProperties(&properties, device.index()));
    return static_cast<int64_t>(properties.totalGlobalMem);
  }
#endif
  return HostMemoryLimit();
}

}  // namespace rankherd
