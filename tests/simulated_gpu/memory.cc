#include "tests/simulated_gpu/memory.h"

#include <sys/mman.h>

#include <csignal>
#include <map>
#include <mutex>
#include <optional>

#include "tests/simulated_gpu/process.h"

namespace rankherd::simulated_gpu {
namespace {

constexpr size_t kContextBytes = 520 << 20;
constexpr int kAnonymous = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

class Ranges {
 public:
  struct Range {
    std::byte* first;
    size_t bytes;
  };

  void Add(void* first, size_t bytes) {
    const std::scoped_lock lock(mutex_);
    sizes_[static_cast<std::byte*>(first)] = bytes;
  }

  size_t Remove(void* first) {
    const std::scoped_lock lock(mutex_);
    const auto removed = sizes_.extract(static_cast<std::byte*>(first));
    if (removed.empty()) Violation("memory is released that was never taken");
    return removed.mapped();
  }

  std::optional<Range> Around(const void* address) {
    const std::scoped_lock lock(mutex_);
    auto found = sizes_.upper_bound(static_cast<const std::byte*>(address));
    if (found == sizes_.begin()) return std::nullopt;
    const auto [first, bytes] = *--found;
    return address < first + bytes ? std::optional(Range{first, bytes}) : std::nullopt;
  }

 private:
  std::mutex mutex_;
  std::map<std::byte*, size_t, std::less<>> sizes_;
};

// These are never destroyed, because LibTorch frees tensors while the process exits.
Ranges& device_ranges = *new Ranges;
Ranges& pinned_ranges = *new Ranges;

std::mutex usage_mutex;
size_t used_bytes = kContextBytes;

struct sigaction earlier_handler;

void ExplainFault(int /*signal*/, siginfo_t* info, void* /*context*/) {
  // The earlier handler gets a real fault when this returns and the instruction is repeated.
  sigaction(SIGSEGV, &earlier_handler, nullptr);
  if (info->si_code <= SI_USER) {
    raise(SIGSEGV);
  } else if (IsOnDevice(info->si_addr)) {
    Violation("a host read or write of device memory");
  }
}

void WatchForFaults() {
  struct sigaction handler = {};
  handler.sa_sigaction = &ExplainFault;
  handler.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaction(SIGSEGV, &handler, &earlier_handler);
}

void Replace(void* address, size_t bytes, int protection) {
  if (mmap(BackingOf(address, bytes), bytes, protection, kAnonymous | MAP_FIXED, -1, 0) ==
      MAP_FAILED)
    Violation("the host cannot map the GPU's memory");
}

}  // namespace

// The bytes of a reservation are kept directly behind its addresses.
void* ReserveAddresses(size_t bytes) {
  static std::once_flag once;
  std::call_once(once, WatchForFaults);
  void* first = mmap(nullptr, 2 * bytes, PROT_NONE, kAnonymous, -1, 0);
  if (first == MAP_FAILED) Violation("the host has no addresses left for the GPU's memory");
  device_ranges.Add(first, bytes);
  return first;
}

size_t ReleaseAddresses(void* first) {
  const size_t bytes = device_ranges.Remove(first);
  munmap(first, 2 * bytes);
  return bytes;
}

void Map(void* address, size_t bytes) { Replace(address, bytes, PROT_READ | PROT_WRITE); }
void Unmap(void* address, size_t bytes) { Replace(address, bytes, PROT_NONE); }

bool IsOnDevice(const void* address) { return device_ranges.Around(address).has_value(); }

std::byte* BackingOf(const void* address, size_t bytes) {
  const std::optional<Ranges::Range> range = device_ranges.Around(address);
  const size_t offset = range ? static_cast<const std::byte*>(address) - range->first : 0;
  if (!range || offset + bytes > range->bytes)
    Violation("the device was given memory that it does not have");
  return range->first + range->bytes + offset;
}

bool Claim(Owner owner, size_t bytes) {
  const std::scoped_lock lock(usage_mutex);
  if (bytes > kMemoryBytes - used_bytes) return false;
  used_bytes += bytes;
  if (owner == Owner::kAllocator) {
    const int64_t reserved = Count(&Counts::reserved_bytes, static_cast<int64_t>(bytes));
    const int64_t peak = Count(&Counts::peak_reserved_bytes, 0);
    if (reserved > peak) Count(&Counts::peak_reserved_bytes, reserved - peak);
  }
  return true;
}

void GiveBack(Owner owner, size_t bytes) {
  const std::scoped_lock lock(usage_mutex);
  used_bytes -= bytes;
  if (owner == Owner::kAllocator) Count(&Counts::reserved_bytes, -static_cast<int64_t>(bytes));
}

size_t FreeBytes() {
  const std::scoped_lock lock(usage_mutex);
  return kMemoryBytes - used_bytes;
}

void Pin(void* first, size_t bytes) { pinned_ranges.Add(first, bytes); }
void Unpin(void* first) { pinned_ranges.Remove(first); }
bool IsPinned(const void* address) { return pinned_ranges.Around(address).has_value(); }

}  // namespace rankherd::simulated_gpu
