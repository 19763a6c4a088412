#include "worker/memory/device.h"

#include <torch/csrc/api/include/torch/version.h>

#include <mutex>

#include "absl/base/no_destructor.h"
#include "absl/time/clock.h"
#include "collectives/device.h"
#include "collectives/watchdog.h"
#include "common/log.h"
#include "common/os/memory_limit.h"
#include "common/os/process.h"
#include "common/status.h"
#include "rankherd/progress.h"
#include "runtime/exception.h"
#include "worker/memory/host_allocator.h"
#include "worker/ops/gpu/launch.h"
#include "worker/ops/kernel_trials.h"

#if RANKHERD_WITH_CUDA
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>
#include <cuda_runtime_api.h>

#include "collectives/cuda_event.h"
#include "collectives/nccl_api.h"
#endif

namespace rankherd {
namespace {

absl::NoDestructor<std::string> gpu_warning;

// Turns rankherd's own kernels on if each of them agrees with ATen on this GPU.
void TryGpuKernels(at::Device device) {
  if (GetEnv("RANKHERD_GPU_KERNELS") == "0") return;
  const absl::Time start = absl::Now();
  ThisProcessor().gpu_kernels = gpu::CudaLauncher();
  absl::Status status;
  const absl::Status thrown = Catch([&] {
    for (const at::ScalarType type : {at::kBFloat16, at::kFloat}) {
      for (const KernelTrial& trial : KernelTrials(at::TensorOptions(device).dtype(type)))
        status.Update(CompareWithAten(trial));
      ReportProgress();
    }
  });
  status.Update(thrown);
  if (status.ok()) {
    RH_LOG(kInfo, "the fused kernels agree with ATen on ", device.str(), "; the check took ",
           absl::ToInt64Milliseconds(absl::Now() - start), " ms");
    return;
  }
  ThisProcessor().gpu_kernels = nullptr;
  // A bad memory access leaves the CUDA context unusable, so ATen cannot take over.
  if (!Catch([&] { at::ones({}, device).item(); }).ok()) {
    throw StatusError(ToStatus(MakeError(
        v1::Error::DEVICE_ERROR, absl::StrCat("the GPU failed in a trial: ", status.message()),
        "Check the node with nvidia-smi. `env: {RANKHERD_GPU_KERNELS: \"0\"}` uses ATen alone.")));
  }
  WarnOfGpuFault(status, "the fused kernels");
}

}  // namespace

void WarnOfGpuFault(const absl::Status& fault, std::string_view what) {
  *gpu_warning =
      absl::StrCat(fault.message(), "; the worker goes on without ", what, ", and is slower");
  RH_LOG(kWarning, *gpu_warning);
}

const std::string& GpuWarning() { return *gpu_warning; }

at::Device UseDevice(const std::string& name) {
  const at::Device device = OpenDevice(name);
  if (device.is_cpu()) UseHostAllocator();
  if (device.is_cuda()) {
    // cuDNN's attention builds a plan for each new shape, and here shapes hardly ever repeat.
    at::globalContext().setSDPUseCuDNN(false);
    // NVIDIA's container images enable TF32, which would cut fp32 matmuls to 10 bits of mantissa.
    at::globalContext().setAllowTF32CuBLAS(false);
    static std::once_flag tried;
    std::call_once(tried, TryGpuKernels, device);
  }
  return device;
}

std::string LibrariesFor([[maybe_unused]] at::Device device) {
#if RANKHERD_WITH_CUDA
  if (device.is_cuda()) return "LibTorch " TORCH_VERSION ", NCCL " + NcclVersion();
#endif
  return "LibTorch " TORCH_VERSION;
}

void ReportProgressOn([[maybe_unused]] at::Device device) {
  ReportProgress();
#if RANKHERD_WITH_CUDA
  if (device.is_cuda()) {
    Watchdog::Get().Follow(
        ValueOrThrow(CudaEvent::RecordOn(c10::cuda::getCurrentCUDAStream(device.index()))));
  }
#endif
}

void ReleaseFreedMemory([[maybe_unused]] at::Device device) {
#if RANKHERD_WITH_CUDA
  if (device.is_cuda()) c10::cuda::CUDACachingAllocator::emptyCache();
#endif
}

at::Tensor StagedFor(at::Device device, const at::Tensor& values) {
  return device.is_cuda() ? values.pin_memory() : values;
}

Download::Download(const at::Tensor& tensor)
    : copy_(at::empty(tensor.sizes(),
                      at::TensorOptions(tensor.dtype()).pinned_memory(tensor.is_cuda()))
                .copy_(tensor, /*non_blocking=*/true)) {
#if RANKHERD_WITH_CUDA
  if (tensor.is_cuda())
    arrival_ = ValueOrThrow(CudaEvent::RecordOn(c10::cuda::getCurrentCUDAStream()));
#endif
}

const at::Tensor& Download::Get() const {
  if (arrival_ != nullptr) ThrowIfError(arrival_->Await());
  return copy_;
}

int64_t TotalMemory([[maybe_unused]] at::Device device) {
#if RANKHERD_WITH_CUDA
  if (device.is_cuda()) {
    cudaDeviceProp properties = {};
    C10_CUDA_CHECK(cudaGetDeviceProperties(&properties, device.index()));
    return static_cast<int64_t>(properties.totalGlobalMem);
  }
#endif
  return HostMemoryLimit();
}

}  // namespace rankherd
