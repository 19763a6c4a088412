#include "worker/ops/gpu/launch.h"

#include <algorithm>
#include <limits>

#include "common/math.h"

#if RANKHERD_WITH_CUDA
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>
#endif

namespace rankherd::gpu {
namespace {

int Narrowed(int64_t size) {
  TORCH_CHECK(size <= std::numeric_limits<int>::max(), "a GPU kernel cannot take a size of ", size);
  return static_cast<int>(size);
}

Array ArrayOf(const at::Tensor& tensor, bool is_output) {
  Array array = {MemoryOf(tensor, is_output)};
  if (!tensor.defined()) return array;
  const int64_t axes = tensor.dim();
  array.is_bf16 = tensor.scalar_type() == at::kBFloat16;
  TORCH_INTERNAL_ASSERT(array.is_bf16 || tensor.scalar_type() == at::kFloat);
  TORCH_INTERNAL_ASSERT(axes <= 3 &&
                        (tensor.stride(-1) == 1 || tensor.size(-1) == 1 || tensor.numel() == 0));
  array.rows = axes > 1 ? Narrowed(tensor.size(0)) : 1;
  array.heads = axes > 2 ? Narrowed(tensor.size(1)) : 1;
  array.width = Narrowed(tensor.size(-1));
  array.row_stride = axes > 1 ? tensor.stride(0) : 0;
  array.head_stride = axes > 2 ? tensor.stride(1) : 0;
  return array;
}

}  // namespace

Memory MemoryOf(const at::Tensor& tensor, bool is_output) {
  if (!tensor.defined()) return {};
  TORCH_INTERNAL_ASSERT(tensor.device().type() == ThisProcessor().gpu_kernels->device);
  const size_t bytes =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.element_size());
  return {tensor.data_ptr(), static_cast<int64_t>(bytes), is_output};
}

Array Input(const at::Tensor& tensor) { return ArrayOf(tensor, /*is_output=*/false); }
Array Output(const at::Tensor& tensor) { return ArrayOf(tensor, /*is_output=*/true); }

void Launch(const Kernel& kernel, int64_t blocks, int64_t work) {
  if (blocks == 0) return;
  const auto threads =
      static_cast<int>(std::clamp<int64_t>(RoundUp(work, kWarp), kWarp, kMaxThreads));
  ThisProcessor().gpu_kernels->launch(kernel, {Narrowed(blocks), threads});
}

const Launcher* CudaLauncher() {
#if RANKHERD_WITH_CUDA
  static constexpr Launcher kOnCurrentStream = {
      at::kCUDA, [](const Kernel& kernel, Grid grid) {
        C10_CUDA_CHECK(static_cast<cudaError_t>(
            EnqueueOnStream(kernel, grid, c10::cuda::getCurrentCUDAStream().stream())));
      }};
  return &kOnCurrentStream;
#else
  return nullptr;
#endif
}

}  // namespace rankherd::gpu
