#include "collectives/device.h"

#include <ATen/Parallel.h>
#include <unistd.h>

#include "common/os/process.h"
#include "common/os/shared_memory.h"
#include "common/status.h"
#include "runtime/exception.h"

#if RANKHERD_WITH_CUDA
#include <c10/core/AllocatorConfig.h>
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
    // Micro-batches vary in size, which would fragment GPU memory without expandable segments.
    if (!GetEnv("PYTORCH_CUDA_ALLOC_CONF") && !GetEnv("PYTORCH_ALLOC_CONF"))
      c10::CachingAllocator::setAllocatorSettings("expandable_segments:True");
    at::globalContext().lazyInitDevice(at::kCUDA);
    c10::cuda::set_device(device.index());
    SetDevicePeakProbe([] {
      const auto stats =
          c10::cuda::CUDACachingAllocator::getDeviceStats(c10::cuda::current_device());
      return stats.allocated_bytes.front().peak;  // The first entry is the total over all pools.
    });
  }
#endif
  return device;
}

v1::Error DeviceError(at::Device device, std::string_view call, int code, std::string_view text) {
  v1::Error error = MakeError(
      v1::Error::DEVICE_ERROR, absl::StrCat(call, " failed on ", device.str(), ": ", text),
      "Check the node with nvidia-smi; NCCL_DEBUG=INFO under `env` logs NCCL's view.");
  AddEvidence(error, "call", call);
  AddEvidence(error, "code", code);
  AddEvidence(error, "device", device.str());
  return error;
}

void UnregisterOpenMp() {
  at::get_num_threads();  // This call starts OpenMP, which creates the file.
  RemoveOpenMpFile(getpid());
}

}  // namespace rankherd
