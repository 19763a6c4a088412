#include "worker/memory/host_allocator.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <malloc.h>
#include <sys/mman.h>

#include <atomic>
#include <memory>
#include <mutex>

#include "batch/work_sizes.h"

namespace rankherd {
namespace {

std::atomic<int64_t> host_held_bytes = 0;
std::atomic<int64_t> host_peak_bytes = 0;

// Asks for transparent huge pages, which mean fewer page faults on first touch and fewer TLB misses
// afterwards.
void AskForHugePages(void* data, size_t bytes) {
  constexpr size_t kHugePage = 2 << 20;
  if (std::align(kHugePage, kHugePage, data, bytes) != nullptr)
    madvise(data, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
}

// glibc maps each allocation of this size or more anew, and the kernel then clears its pages.
constexpr size_t kLeastMappedBytes = 32 << 20;
// The latest freed block of up to this size is kept, because each micro-batch's logits need one.
constexpr size_t kLargestSpareBytes = 4 * LogitChunkElements(/*on_gpu=*/false) + (1 << 20);
std::atomic<void*> spare_block = nullptr;

void* AllocateOnHost(size_t bytes) {
  if (bytes >= kLeastMappedBytes) {
    void* spare = spare_block.exchange(nullptr);
    const size_t room = malloc_usable_size(spare);
    if (room >= bytes && room <= bytes + bytes / 8) return spare;
    c10::free_cpu(spare);
  }
  void* data = c10::alloc_cpu(bytes);
  AskForHugePages(data, bytes);
  return data;
}

class CountingCPUAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    void* data = AllocateOnHost(bytes);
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
    const size_t bytes = malloc_usable_size(data);
    host_held_bytes -= static_cast<int64_t>(bytes);
    const bool is_kept = bytes >= kLeastMappedBytes && bytes <= kLargestSpareBytes;
    c10::free_cpu(is_kept ? spare_block.exchange(data) : data);
  }
};

}  // namespace

void UseHostAllocator() {
  static std::once_flag once;
  std::call_once(once, [] {
    // Activations are freed and allocated again at every layer. By default glibc returns their
    // memory to the kernel each time, and the resulting page faults cost more than the arithmetic.
    mallopt(M_MMAP_THRESHOLD, kLeastMappedBytes);
    mallopt(M_TRIM_THRESHOLD, -1);
    c10::SetCPUAllocator(new CountingCPUAllocator);
  });
}

int64_t HostHeldBytes() { return host_held_bytes; }
int64_t HostPeakBytes() { return host_peak_bytes; }
void ResetHostPeak() { host_peak_bytes = host_held_bytes.load(); }

}  // namespace rankherd
