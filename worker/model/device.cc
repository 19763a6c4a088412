#include "worker/model/device.h"

#include <unistd.h>

#include "collectives/nccl_api.h"
#include "collectives/watchdog.h"
#include "common/exception.h"
#include "common/status.h"
#include "rankherd/progress.h"
#include "worker/model/host_allocator.h"

#if RANKHERD_WITH_CUDA
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAFunctions.h>
#include <cuda_runtime_api.h>
#endif

namespace rankherd {

at::Device UseDevice(const std::string& name) {
  const at::Device device(name);
  if (device.is_cpu()) UseHostAllocator();
#if RANKHERD_WITH_CUDA
  if (device.is_cuda()) {
    if (device.index() >= c10::cuda::device_count()) {
      throw StatusError(ToStatus(MakeError(
          v1::Error::DEVICE_ERROR, "CUDA cannot use " + name,
          "It needs a driver for CUDA 13; see nvidia-smi. `device: cpu` trains without the GPU.")));
    }
    at::globalContext().lazyInitDevice(at::kCUDA);
    c10::cuda::set_device(device.index());
    // cuDNN's attention builds a plan for each new shape, and here hardly any two calls share one.
    at::globalContext().setSDPUseCuDNN(false);
    SetDevicePeakProbe([] {
      const auto stats =
          c10::cuda::CUDACachingAllocator::getDeviceStats(c10::cuda::current_device());
      return stats.allocated_bytes.front().peak;  // Of all pools together.
    });
  }
#endif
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
