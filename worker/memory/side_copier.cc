#include "worker/memory/side_copier.h"

#include "collectives/device.h"

#if RANKHERD_WITH_CUDA
#include <c10/cuda/CUDAException.h>
#include <cuda_runtime_api.h>
#endif

namespace rankherd {
namespace {

// On the CPU, a piece stays in the core's cache between its checksum and its copy.
constexpr int64_t kPieceOnCpu = 1 << 16;
constexpr int64_t kPieceOnGpu = 1 << 20;

}  // namespace

SideCopier::SideCopier(at::Device device, [[maybe_unused]] HostMemory& host) : device_(device) {
#if RANKHERD_WITH_CUDA
  if (!device.is_cuda()) return;
  staging_ = host.Zeros(kPieceOnGpu, at::kFloat);
  // A stream from LibTorch's pool might be the one on which a graph is being captured. Like those,
  // this one lasts as long as the process.
  C10_CUDA_CHECK(cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking, /*priority=*/0));
#endif
}

absl::StatusOr<std::span<const float>> SideCopier::Read(const at::Tensor& tensor,
                                                        int64_t first) const {
  const std::span<const float> piece(
      tensor.const_data_ptr<float>() + first,
      std::min(tensor.numel() - first, device_.is_cpu() ? kPieceOnCpu : kPieceOnGpu));
  if (stream_ == nullptr) return piece;
#if RANKHERD_WITH_CUDA
  cudaError_t code = cudaSetDevice(device_.index());
  if (code == cudaSuccess) {
    code = cudaMemcpyAsync(staging_.data_ptr(), piece.data(), piece.size_bytes(),
                           cudaMemcpyDeviceToHost, stream_);
  }
  if (code == cudaSuccess) code = cudaStreamSynchronize(stream_);
  if (code != cudaSuccess)
    return ToStatus(DeviceError(device_, "cudaMemcpyAsync", code, cudaGetErrorString(code)));
#endif
  return std::span(staging_.const_data_ptr<float>(), piece.size());
}

}  // namespace rankherd
