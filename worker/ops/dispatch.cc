#include "worker/ops/dispatch.h"

#include <ATen/Parallel.h>
#include <ATen/Version.h>

#include <algorithm>
#include <atomic>
#include <string>

#include "common/math.h"
#include "sharding/slice.h"
#include "worker/ops/gpu/launch.h"

namespace rankherd {

Processor& ThisProcessor() {
  static Processor processor = [] {
    const std::string capability = at::get_cpu_capability();
    return Processor{.instructions = capability == "AVX512" ? &avx512::kKernels
                                     : capability == "AVX2" ? &avx2::kKernels
                                                            : nullptr,
                     .has_bf16 = __builtin_cpu_supports("avx512bf16") != 0,
                     .prefers_own_matmul = !__builtin_cpu_is("intel")};
  }();
  return processor;
}

const CpuKernels* CpuKernelsFor(const at::Tensor& tensor) {
  const InstructionSet* instructions = ThisProcessor().instructions;
  if (instructions == nullptr || !tensor.is_cpu()) return nullptr;
  if (tensor.scalar_type() == at::kFloat) return &instructions->fp32;
  return tensor.scalar_type() == at::kBFloat16 ? &instructions->bf16 : nullptr;
}

bool SuitsGpuKernels(const at::Tensor& tensor) {
  const gpu::Launcher* launcher = ThisProcessor().gpu_kernels;
  return launcher != nullptr && tensor.device().type() == launcher->device &&
         (tensor.scalar_type() == at::kFloat || tensor.scalar_type() == at::kBFloat16);
}

TensorRows::TensorRows(const at::Tensor& tensor)
    : data_(static_cast<std::byte*>(tensor.data_ptr())),
      width_(tensor.size(-1)),
      count_(tensor.numel() / width_),
      inner_rows_(tensor.dim() == 3 ? tensor.size(1) : 1),
      outer_bytes_(tensor.stride(0) * tensor.element_size()),
      inner_bytes_(tensor.dim() == 3 ? tensor.stride(1) * tensor.element_size() : 0) {
  TORCH_INTERNAL_ASSERT(tensor.dim() <= 3 &&
                        (width_ == 1 || count_ == 0 || tensor.stride(-1) == 1));
}

void InParallel(int64_t count, int64_t cost, absl::FunctionRef<void(int64_t, int64_t)> visit) {
  constexpr int64_t kWorthAThread = 16384;
  at::parallel_for(0, count, DivideUp(kWorthAThread, std::max<int64_t>(1, cost)), visit);
}

void ForEachTask(int64_t count, absl::FunctionRef<void(int64_t)> visit) {
  std::atomic<int64_t> next = 0;
  at::parallel_for(0, count, 1, [&](int64_t /*first*/, int64_t /*end*/) {
    for (int64_t task = next++; task < count; task = next++) visit(task);
  });
}

ThreadScratch::ThreadScratch(int64_t floats)
    : floats_(at::empty({at::get_num_threads(), RoundUp(floats, kWidestVector)}, at::kFloat)) {}

float* ThreadScratch::own() const {
  return floats_.data_ptr<float>() + at::get_thread_num() * floats_.size(1);
}

}  // namespace rankherd
