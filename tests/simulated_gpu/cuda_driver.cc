// The CUDA driver's calls that LibTorch and the KV cache make: contexts, and virtual memory.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include "tests/simulated_gpu/cuda_result.h"
#include "tests/simulated_gpu/memory.h"
#include "tests/simulated_gpu/process.h"

namespace rankherd::simulated_gpu {
namespace {

// NOLINTNEXTLINE(performance-no-int-to-ptr): the driver takes addresses as integers.
void* AddressOf(CUdeviceptr pointer) { return reinterpret_cast<void*>(pointer); }

[[noreturn]] void UnknownDriverCall() { Violation("a call of the CUDA driver is not simulated"); }

}  // namespace

extern "C" {

// LibTorch looks up all calls that it may ever need, and fails if one is missing.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function,
                                             unsigned /*version*/, unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* found) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (*function == nullptr) *function = reinterpret_cast<void*>(&UnknownDriverCall);
  return found == nullptr ? cudaSuccess : Answer(found, cudaDriverEntryPointSuccess);
}

CUresult cuInit(unsigned /*flags*/) { return CUDA_SUCCESS; }

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "unknown error";
  return CUDA_SUCCESS;
}

// The simulated GPU has none of the optional features that LibTorch asks about, such as fabrics.
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute /*attribute*/, CUdevice /*device*/) {
  *value = 0;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0;
  *active = HasContext(device) ? 1 : 0;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  static int only_context;
  *context = HasContext(CurrentDevice()) ? reinterpret_cast<CUcontext>(&only_context) : nullptr;
  return CUDA_SUCCESS;
}

// The grouped product describes its operands to the device with this.
CUresult cuTensorMapEncodeTiled(CUtensorMap* /*map*/, CUtensorMapDataType /*type*/,
                                cuuint32_t /*rank*/, void* /*address*/, const cuuint64_t* /*sizes*/,
                                const cuuint64_t* /*strides*/, const cuuint32_t* /*box*/,
                                const cuuint32_t* /*element_strides*/,
                                CUtensorMapInterleave /*interleave*/,
                                CUtensorMapSwizzle /*swizzle*/,
                                CUtensorMapL2promotion /*promotion*/,
                                CUtensorMapFloatOOBfill /*fill*/) {
  return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t* granularity,
                                       const CUmemAllocationProp* /*properties*/,
                                       CUmemAllocationGranularity_flags /*option*/) {
  *granularity = 2 << 20;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* pointer, size_t bytes, size_t /*alignment*/,
                             CUdeviceptr /*wanted*/, unsigned long long /*flags*/) {
  *pointer = reinterpret_cast<CUdeviceptr>(ReserveAddresses(bytes));
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr pointer, size_t /*bytes*/) {
  ReleaseAddresses(AddressOf(pointer));
  return CUDA_SUCCESS;
}

// The handle of physical memory is its size.
CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes,
                     const CUmemAllocationProp* /*properties*/, unsigned long long /*flags*/) {
  *handle = bytes;
  return Claim(Owner::kAllocator, bytes) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  GiveBack(Owner::kAllocator, handle);
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr pointer, size_t bytes, size_t /*offset*/,
                  CUmemGenericAllocationHandle /*handle*/, unsigned long long /*flags*/) {
  Map(AddressOf(pointer), bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr pointer, size_t bytes) {
  Unmap(AddressOf(pointer), bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr /*pointer*/, size_t /*bytes*/,
                        const CUmemAccessDesc* /*access*/, size_t /*count*/) {
  return CUDA_SUCCESS;
}
}

}  // namespace rankherd::simulated_gpu
