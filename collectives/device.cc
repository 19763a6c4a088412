#include "collectives/device.h"

#include <ATen/Parallel.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/exception.h"
#include "rankherd/error.h"

#if RANKHERD_WITH_CUDA
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>
#endif

namespace rankherd {

at::Device OpenDevice(const std::string& name) {
  const at::Device device(name);
#if RANKHERD_WITH_CUDA
  if (device.is_cuda()) {
    if (device.index() >= c10::cuda::device_count()) {
      throw StatusError(ToStatus(MakeError(
          v1::Error::DEVICE_ERROR, "CUDA cannot use " + name,
          "It needs a driver for CUDA 13; see nvidia-smi. `device: cpu` trains without the GPU.")));
    }
    at::globalContext().lazyInitDevice(at::kCUDA);
    c10::cuda::set_device(device.index());
    SetDevicePeakProbe([] {
      const auto stats =
          c10::cuda::CUDACachingAllocator::getDeviceStats(c10::cuda::current_device());
      return stats.allocated_bytes.front().peak;  // Of all pools together.
    });
  }
#endif
  return device;
}

void UnregisterOpenMp() {
  at::get_num_threads();  // Starts OpenMP.
  shm_unlink(absl::StrCat("/__KMP_REGISTERED_LIB_", getpid(), "_", getuid()).c_str());
}

}  // namespace rankherd
