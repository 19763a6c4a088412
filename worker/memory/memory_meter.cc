#include "worker/memory/memory_meter.h"

#include "worker/memory/host_allocator.h"
#include "worker/memory/stable_buffer.h"

#if RANKHERD_WITH_CUDA
#include <c10/cuda/CUDACachingAllocator.h>
#endif

namespace rankherd {

MemoryMeter::MemoryMeter(at::Device device) : device_(device) {
  ResetHostPeak();
#if RANKHERD_WITH_CUDA
  if (device.is_cuda()) c10::cuda::CUDACachingAllocator::resetPeakStats(device.index());
#endif
}

wire::MemoryUse MemoryMeter::Read() const {
  wire::MemoryUse use;
  if (device_.is_cpu()) {
    use.set_held_bytes(HostHeldBytes());
    use.set_peak_bytes(HostPeakBytes());
  }
#if RANKHERD_WITH_CUDA
  if (device_.is_cuda()) {
    // The first entry of the statistics is the total over all of the allocator's pools.
    const auto bytes =
        c10::cuda::CUDACachingAllocator::getDeviceStats(device_.index()).allocated_bytes.front();
    use.set_held_bytes(bytes.current + StableBuffer::AllocatedBytes());
    use.set_peak_bytes(bytes.peak + StableBuffer::AllocatedBytes());
  }
#endif
  return use;
}

}  // namespace rankherd
