#include "worker/model/memory_meter.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <malloc.h>
#include <sys/mman.h>

#include <atomic>
#include <memory>

#if RANKHERD_WITH_CUDA
#include <c10/cuda/CUDACachingAllocator.h>
#endif

namespace rankherd {
namespace {

std::atomic<int64_t> host_held_bytes = 0;
std::atomic<int64_t> host_peak_bytes = 0;

// Fewer faults when they are first touched, and fewer misses of the TLB after that.
void AskForHugePages(void* data, size_t bytes) {
  constexpr size_t kHugePage = 2 << 20;
  if (std::align(kHugePage, kHugePage, data, bytes) != nullptr)
    madvise(data, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
}

class CountingCPUAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    AskForHugePages(data, bytes);
    const int64_t held = host_held_bytes += static_cast<int64_t>(malloc_usable_size(data));
    int64_t peak = host_peak_bytes;
    while (peak < held && !host_peak_bytes.compare_exchange_weak(peak, held)) continue;
    return {data, data, &Free, at::Device(at::kCPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &Free; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  static void Free(void* data) {
    host_held_bytes -= static_cast<int64_t>(malloc_usable_size(data));
    c10::free_cpu(data);
  }
};

}  // namespace

void UseHostAllocator() {
  // Activations are freed and allocated again at every layer. By default glibc hands them back to
  // the kernel each time, and the page faults cost more than the arithmetic on them.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, -1);
  static auto* const allocator = new CountingCPUAllocator;
  c10::SetCPUAllocator(allocator);
}

MemoryMeter::MemoryMeter(at::Device device) : device_(device) {
  host_peak_bytes = host_held_bytes.load();
#if RANKHERD_WITH_CUDA
  if (device.is_cuda()) c10::cuda::CUDACachingAllocator::resetPeakStats(device.index());
#endif
}

wire::MemoryUse MemoryMeter::Read() const {
  wire::MemoryUse use;
  if (device_.is_cpu()) {
    use.set_held_bytes(host_held_bytes);
    use.set_peak_bytes(host_peak_bytes);
  }
#if RANKHERD_WITH_CUDA
  if (device_.is_cuda()) {
    // The first is of all pools together.
    const auto bytes =
        c10::cuda::CUDACachingAllocator::getDeviceStats(device_.index()).allocated_bytes.front();
    use.set_held_bytes(bytes.current);
    use.set_peak_bytes(bytes.peak);
  }
#endif
  return use;
}

}  // namespace rankherd
