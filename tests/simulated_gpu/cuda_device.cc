// The CUDA runtime's calls for devices, errors and kernel launches.
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <cstdio>
#include <mutex>
#include <string>
#include <unordered_map>
#include <utility>

#include "tests/simulated_gpu/cuda_result.h"
#include "tests/simulated_gpu/launches.h"
#include "tests/simulated_gpu/own_kernels.h"
#include "tests/simulated_gpu/process.h"

namespace rankherd::simulated_gpu {
namespace {

thread_local cudaError_t last_error = cudaSuccess;

struct LaunchShape {
  dim3 grid;
  dim3 block;
  size_t shared_bytes;
  cudaStream_t stream;
};
thread_local LaunchShape pushed_shape;

std::mutex kernels_mutex;

// LibTorch registers its kernels before this library's globals are constructed.
const char*& NameOf(const void* kernel) {
  static auto& names = *new std::unordered_map<const void*, const char*>;
  return names[kernel];
}

cudaDeviceProp H100() {
  cudaDeviceProp gpu = {};
  std::snprintf(gpu.name, sizeof gpu.name, "Simulated H100");
  gpu.major = 9;
  gpu.totalGlobalMem = kMemoryBytes;
  gpu.multiProcessorCount = 132;
  gpu.warpSize = 32;
  gpu.maxThreadsPerBlock = gpu.maxThreadsDim[0] = gpu.maxThreadsDim[1] = 1024;
  gpu.maxThreadsDim[2] = 64;
  gpu.maxThreadsPerMultiProcessor = 2048;
  gpu.maxBlocksPerMultiProcessor = 32;
  gpu.maxGridSize[0] = INT32_MAX;
  gpu.maxGridSize[1] = gpu.maxGridSize[2] = 65535;
  gpu.regsPerBlock = gpu.regsPerMultiprocessor = 65536;
  gpu.sharedMemPerBlock = 48 << 10;
  gpu.sharedMemPerBlockOptin = 227 << 10;
  gpu.sharedMemPerMultiprocessor = 228 << 10;
  gpu.l2CacheSize = 50 << 20;
  return gpu;
}

// LibTorch asks for the count of devices before it uses one. By then its operators are registered.
void MirrorOperators() {
  if (dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD) == nullptr) return;
  Dl_info self = {};
  dladdr(reinterpret_cast<void*>(&MirrorOperators), &self);
  std::string path = self.dli_fname;
  path.replace(path.rfind('/') + 1, std::string::npos, "libsimulated_operators.so");
  if (dlopen(path.c_str(), RTLD_LAZY) == nullptr) Violation(dlerror());
}

cudaError_t Launch(const void* kernel, const LaunchShape& shape, void** arguments) {
  static const cudaDeviceProp gpu = H100();
  const auto fits = [](dim3 size, const int* limits) {
    return size.x > 0 && size.y > 0 && size.z > 0 && std::cmp_less_equal(size.x, limits[0]) &&
           std::cmp_less_equal(size.y, limits[1]) && std::cmp_less_equal(size.z, limits[2]);
  };
  const dim3 block = shape.block;
  if (!fits(shape.grid, gpu.maxGridSize) || !fits(block, gpu.maxThreadsDim) ||
      std::cmp_greater(block.x * block.y * block.z, gpu.maxThreadsPerBlock) ||
      shape.shared_bytes > gpu.sharedMemPerBlockOptin)
    return Result(cudaErrorInvalidConfiguration);
  std::unique_lock lock(kernels_mutex);
  const char* name = NameOf(kernel);
  lock.unlock();
  if (name == nullptr) name = "without a name";
  if (Task task = OwnKernel(name, shape.grid, block, arguments)) {
    Stream& stream = Stream::Of(shape.stream, "a kernel launch");
    CountKernel(stream);
    SubmitKernel(stream, std::move(task));
  } else {
    DropLaunch(name, shape.stream);
  }
  return Result();
}

}  // namespace

cudaError_t Result(cudaError_t error) {
  if (error == cudaSuccess) error = ContextError();
  if (error != cudaSuccess) last_error = error;
  return error;
}

extern "C" {

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaDriverGetVersion(int* version) { return Answer(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return Answer(version, CUDART_VERSION); }

cudaError_t cudaGetDeviceCount(int* count) {
  static std::once_flag once;
  std::call_once(once, MirrorOperators);
  *count = VisibleGpus();
  return *count > 0 ? cudaSuccess : Result(cudaErrorNoDevice);
}

cudaError_t cudaGetDevice(int* device) { return Answer(device, CurrentDevice()); }

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= VisibleGpus()) return Result(cudaErrorInvalidDevice);
  SetCurrentDevice(device);
  UseContext("cudaSetDevice");
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*device*/) {
  return Answer(properties, H100());
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int /*device*/) {
  static const cudaDeviceProp gpu = H100();
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor:
      return Answer(value, gpu.major);
    case cudaDevAttrComputeCapabilityMinor:
      return Answer(value, gpu.minor);
    case cudaDevAttrMultiProcessorCount:
      return Answer(value, gpu.multiProcessorCount);
    case cudaDevAttrWarpSize:
      return Answer(value, gpu.warpSize);
    case cudaDevAttrMaxGridDimX:
      return Answer(value, gpu.maxGridSize[0]);
    case cudaDevAttrMaxThreadsPerBlock:
      return Answer(value, gpu.maxThreadsPerBlock);
    case cudaDevAttrMaxThreadsPerMultiProcessor:
      return Answer(value, gpu.maxThreadsPerMultiProcessor);
    case cudaDevAttrMaxSharedMemoryPerBlock:
      return Answer(value, gpu.sharedMemPerBlock);
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      return Answer(value, gpu.sharedMemPerBlockOptin);
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      return Answer(value, gpu.sharedMemPerMultiprocessor);
    default:
      Violation("the device attribute " + std::to_string(attribute) + " is not simulated");
  }
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* /*kernel*/) {
  *attributes = {};
  attributes->ptxVersion = attributes->binaryVersion = 90;
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* /*kernel*/, cudaFuncAttribute /*attribute*/,
                                 int /*value*/) {
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks,
                                                                   const void* /*kernel*/,
                                                                   int /*threads*/,
                                                                   size_t /*shared_bytes*/,
                                                                   unsigned /*flags*/) {
  return Answer(blocks, 2);
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  return Launch(kernel, {grid, block, shared_bytes, stream}, arguments);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel,
                                void** arguments) {
  return Launch(kernel,
                {config->gridDim, config->blockDim, config->dynamicSmemBytes, config->stream},
                arguments);
}

// nvcc generates the calls below. No header declares them for other compilers.
// NOLINTBEGIN(bugprone-reserved-identifier)
void** __cudaRegisterFatBinary(void* binary) { return static_cast<void**>(binary); }
void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterVar() {}

void __cudaRegisterFunction(void** /*binary*/, const void* kernel, char* /*device_function*/,
                            const char* name) {
  const std::scoped_lock lock(kernels_mutex);
  NameOf(kernel) = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes,
                                     cudaStream_t stream) {
  pushed_shape = {grid, block, shared_bytes, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes,
                                       cudaStream_t* stream) {
  *grid = pushed_shape.grid;
  *block = pushed_shape.block;
  *shared_bytes = pushed_shape.shared_bytes;
  return Answer(stream, pushed_shape.stream);
}

cudaError_t __cudaGetKernel(const void** handle, const void* kernel) {
  return Answer(handle, kernel);
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                               size_t shared_bytes, cudaStream_t stream) {
  return Launch(kernel, {grid, block, shared_bytes, stream}, arguments);
}
// NOLINTEND(bugprone-reserved-identifier)
}

}  // namespace rankherd::simulated_gpu
