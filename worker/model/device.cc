#include "worker/model/device.h"

#include <unistd.h>

#include "collectives/device.h"
#include "collectives/nccl_api.h"
#include "collectives/watchdog.h"
#include "rankherd/progress.h"
#include "worker/model/host_allocator.h"

#if RANKHERD_WITH_CUDA
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>
#include <cuda_runtime_api.h>
#endif

namespace rankherd {

at::Device UseDevice(const std::string& name) {
  const at::Device device = OpenDevice(name);
  if (device.is_cpu()) UseHostAllocator();
  // cuDNN's attention builds a plan for each new shape, and here hardly any two calls share one.
  if (device.is_cuda()) at::globalContext().setSDPUseCuDNN(false);
  return device;
}

void ReportProgressOn(at::Device device) {
  ReportProgress();
  if (device.is_cuda()) Watchdog::Get().Follow(RecordComputeEvent(device));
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
  return sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
}

}  // namespace rankherd
