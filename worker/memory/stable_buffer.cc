#include "worker/memory/stable_buffer.h"

#include <tuple>
#include <utility>

#include "collectives/device.h"
#include "common/math.h"
#include "runtime/exception.h"

#if RANKHERD_WITH_CUDA
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>
#include <cuda.h>
#include <cuda_runtime_api.h>
#endif

namespace rankherd {
namespace {

int64_t stable_bytes = 0;

}  // namespace

int64_t StableBuffer::AllocatedBytes() { return stable_bytes; }

#if RANKHERD_WITH_CUDA

namespace {

// Calls a function of the CUDA driver, and throws if it fails. The function is looked up through
// the runtime, because a program that links the driver does not start on a machine without one.
template <class Function, class... Arguments>
void CallDriver(at::Device device, const char* name, Arguments... arguments) {
  constexpr unsigned kApiVersion = 12000;
  void* function = nullptr;
  C10_CUDA_CHECK(
      cudaGetDriverEntryPointByVersion(name, &function, kApiVersion, cudaEnableDefault, nullptr));
  TORCH_CHECK(function != nullptr, "the CUDA driver has no ", name);
  const CUresult result = reinterpret_cast<Function*>(function)(arguments...);
  if (result == CUDA_SUCCESS) return;
  throw StatusError(
      ToStatus(result == CUDA_ERROR_OUT_OF_MEMORY
                   ? MakeError(v1::Error::OUT_OF_MEMORY, "the GPU has no room for the KV cache")
                   : DeviceError(device, name, result, "the driver could not map the KV cache")));
}

#define RH_CALL_DRIVER(function, ...) \
  CallDriver<decltype(function)>(device_, #function, __VA_ARGS__)

CUmemAllocationProp MemoryOn(at::Device device) {
  CUmemAllocationProp properties = {};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = device.index();  // NOLINT(bugprone-signed-char-misuse)
  return properties;
}

}  // namespace

StableBuffer::StableBuffer(at::Device device, int64_t max_bytes) : device_(device) {
  const CUmemAllocationProp properties = MemoryOn(device);
  RH_CALL_DRIVER(cuMemGetAllocationGranularity, &granularity_, &properties,
                 CU_MEM_ALLOC_GRANULARITY_MINIMUM);
  reserved_ = RoundUp(max_bytes, static_cast<int64_t>(granularity_));
  RH_CALL_DRIVER(cuMemAddressReserve, &address_, reserved_, /*alignment=*/0, /*addr=*/0,
                 /*flags=*/0);
}

StableBuffer::~StableBuffer() {
  // Errors are ignored, because the next user of a broken device will report them.
  std::ignore = Catch([&] {
    Free();
    RH_CALL_DRIVER(cuMemAddressFree, address_, reserved_);
  });
}

at::Tensor StableBuffer::Allocate(at::IntArrayRef sizes, at::ScalarType type) {
  Free();
  const size_t bytes =
      RoundUp(c10::multiply_integers(sizes) * static_cast<int64_t>(c10::elementSize(type)),
              static_cast<int64_t>(granularity_));
  TORCH_INTERNAL_ASSERT(bytes <= reserved_);
  const CUmemAllocationProp properties = MemoryOn(device_);
  RH_CALL_DRIVER(cuMemCreate, &handle_, bytes, &properties, /*flags=*/0);
  RH_CALL_DRIVER(cuMemMap, address_, bytes, /*offset=*/0, handle_, /*flags=*/0);
  allocated_ = bytes;
  stable_bytes += static_cast<int64_t>(bytes);
  const CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  RH_CALL_DRIVER(cuMemSetAccess, address_, bytes, &access, /*count=*/1);
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the driver gives addresses as integers.
  return at::from_blob(reinterpret_cast<void*>(address_), sizes,
                       at::TensorOptions(device_).dtype(type));
}

void StableBuffer::Free() {
  if (allocated_ == 0) return;
  // Unlike cudaFree, cuMemUnmap does not wait for the kernels that still use the memory.
  c10::cuda::getCurrentCUDAStream(device_.index()).synchronize();
  const size_t bytes = std::exchange(allocated_, 0);
  stable_bytes -= static_cast<int64_t>(bytes);
  RH_CALL_DRIVER(cuMemUnmap, address_, bytes);
  RH_CALL_DRIVER(cuMemRelease, handle_);
}

#undef RH_CALL_DRIVER

#else

StableBuffer::StableBuffer(at::Device device, int64_t /*max_bytes*/) : device_(device) {
  TORCH_CHECK(false, "this build of rankherd has no CUDA");
}

StableBuffer::~StableBuffer() = default;

at::Tensor StableBuffer::Allocate(at::IntArrayRef /*sizes*/, at::ScalarType /*type*/) { return {}; }

void StableBuffer::Free() {}

#endif

}  // namespace rankherd
