// The CUDA runtime's calls that allocate, pin, copy and fill memory.
#include <cuda_runtime_api.h>

#include <cstring>
#include <vector>

#include "tests/simulated_gpu/cuda_result.h"
#include "tests/simulated_gpu/launches.h"
#include "tests/simulated_gpu/memory.h"
#include "tests/simulated_gpu/process.h"

namespace rankherd::simulated_gpu {
namespace {

constexpr size_t kAllocationUnit = 2 << 20;

bool IsPageable(const void* address) { return !IsOnDevice(address) && !IsPinned(address); }

// The place where a copy finds the bytes of a host or device address.
void* BytesAt(const void* address, size_t bytes) {
  return IsOnDevice(address) ? BackingOf(address, bytes) : const_cast<void*>(address);
}

// CUDA stages a pageable source before it returns, and waits for a pageable target to be filled.
// Only a copy from or to pinned memory is left wholly to the stream.
void Copy(void* to, const void* from, size_t bytes, Stream& stream) {
  if (IsPageable(to) || IsPageable(from)) {
    if (stream.capture() != nullptr)
      Violation("a sync during capture: a CUDA graph cannot copy to or from pageable memory");
    Count(&Counts::pageable_bytes, static_cast<int64_t>(bytes));
  }
  if (stream.capture() == nullptr) Count(&Counts::copies);
  void* const target = BytesAt(to, bytes);
  const auto* const source = static_cast<const std::byte*>(BytesAt(from, bytes));
  if (OperatorScope* scope = OperatorScope::Launching()) {
    if (!IsOnDevice(to)) {
      std::memset(to, 0, bytes);
      scope->NoteReadBack();
    }
  } else if (SkipsValuesOf(bytes)) {
    return;
  } else if (IsPageable(from)) {
    stream.Submit([target, staged = std::vector(source, source + bytes)] {
      std::memcpy(target, staged.data(), staged.size());
    });
  } else {
    stream.Submit([=] { std::memmove(target, source, bytes); });
  }
  if (IsPageable(to)) stream.Record().Await();
}

}  // namespace

extern "C" {

cudaError_t cudaMalloc(void** address, size_t bytes) {
  UseContext("cudaMalloc");
  ForbidDuringCapture("cudaMalloc");
  bytes = (bytes / kAllocationUnit + (bytes % kAllocationUnit > 0 ? 1 : 0)) * kAllocationUnit;
  if (bytes == 0) return Answer(address, nullptr);
  if (!Claim(Owner::kAllocator, bytes)) return Result(cudaErrorMemoryAllocation);
  *address = ReserveAddresses(bytes);
  Map(*address, bytes);
  return cudaSuccess;
}

cudaError_t cudaFree(void* address) {
  Stream::SynchronizeAll("cudaFree");
  if (address != nullptr) GiveBack(Owner::kAllocator, ReleaseAddresses(address));
  return Result();
}

cudaError_t cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  UseContext("cudaMemGetInfo");
  *free_bytes = FreeBytes();
  return Answer(total_bytes, kMemoryBytes);
}

cudaError_t cudaHostRegister(void* address, size_t bytes, unsigned /*flags*/) {
  UseContext("cudaHostRegister");
  Pin(address, bytes);
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* address) {
  Stream::SynchronizeAll("cudaHostUnregister");
  Unpin(address);
  return Result();
}

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned flags) {
  *address = std::malloc(bytes);
  return cudaHostRegister(*address, bytes, flags);
}

cudaError_t cudaFreeHost(void* address) {
  const cudaError_t result = cudaHostUnregister(address);
  std::free(address);
  return result;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  *attributes = {};
  attributes->device = CurrentDevice();
  attributes->type = IsOnDevice(address) ? cudaMemoryTypeDevice
                     : IsPinned(address) ? cudaMemoryTypeHost
                                         : cudaMemoryTypeUnregistered;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  if (bytes > 0) Copy(to, from, bytes, Stream::Of(stream, "cudaMemcpyAsync"));
  return Result();
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* address, int value, size_t bytes, cudaStream_t handle) {
  Stream& stream = Stream::Of(handle, "cudaMemsetAsync");
  if (bytes > 0 && OperatorScope::Launching() == nullptr && !SkipsValuesOf(bytes))
    stream.Submit([=, first = BackingOf(address, bytes)] { std::memset(first, value, bytes); });
  return Result();
}
}

}  // namespace rankherd::simulated_gpu
