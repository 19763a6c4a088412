#include "worker/rollout/cuda_graph_cache.h"

#include <tuple>

#include "common/status.h"
#include "runtime/exception.h"
#include "worker/memory/device.h"
#include "worker/memory/stable_buffer.h"
#include "worker/ops/pointwise.h"

#if RANKHERD_WITH_CUDA
#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDAGuard.h>
#endif

namespace rankherd {

struct CudaGraphCache::Recording {
  std::vector<at::Tensor> inputs;
#if RANKHERD_WITH_CUDA
  std::unique_ptr<at::cuda::CUDAGraph> graph;
  at::Tensor output;
  uint64_t collectives = 0;
#endif
};

absl::Status CudaGraphCache::TryOn(at::Device device) {
  bool agrees = true;
  RH_TRY(Catch([&] {
    constexpr int64_t kSide = 16;
    StableBuffer buffer(device, kSide * kSide * sizeof(float));
    CudaGraphCache graphs(device);
    for (int round = 1; round <= 2; ++round) {
      const at::Tensor values = (at::arange(kSide * kSide) * round).sin().view({kSide, kSide});
      const at::Tensor weight = buffer.Allocate(values.sizes(), at::kFloat).copy_(values);
      const auto function = [&](at::TensorList in) { return Swiglu(in[0].mm(weight)).value; };
      agrees &= graphs.Run(function, {values}).cpu().allclose(function({values.to(device)}).cpu());
      buffer.Free();
    }
  }));
  return agrees ? absl::OkStatus() : absl::DataLossError("a CUDA graph gave a wrong result");
}

CudaGraphCache::CudaGraphCache(at::Device device, ProcessGroup ranks)
    : device_(device), ranks_(std::move(ranks)) {}

CudaGraphCache::~CudaGraphCache() {
  if (first_ == nullptr) return;
  // Errors are ignored, because the next user of a broken device will report them.
#if RANKHERD_WITH_CUDA
  // A replay may still be running. The allocator does not know that, and would unmap its memory.
  if (device_.is_cuda())
    std::ignore = Catch([] { c10::cuda::getCurrentCUDAStream().synchronize(); });
#endif
  by_shapes_.clear();
  // Nothing else can reuse the graphs' memory pool, so it is returned to the device.
  std::ignore = Catch([&] { ReleaseFreedMemory(device_); });
}

void CudaGraphCache::Record([[maybe_unused]] Function function, Recording& recording) {
#if RANKHERD_WITH_CUDA
  if (device_.is_cuda()) {
    // The default stream cannot be captured. All captures share one side stream, because cuBLAS
    // keeps a workspace for each stream that it has seen.
    static const c10::cuda::CUDAStream stream = c10::cuda::getStreamFromPool();
    ranks_.Settle();
    c10::cuda::getCurrentCUDAStream().synchronize();
    const c10::cuda::CUDAStreamGuard on_stream(stream);
    const auto record = [&] {
      recording.collectives =
          ranks_.Capture([&] { recording.output = function(recording.inputs); });
    };
    // This warm-up call lets libraries initialize and NCCL connect, which a capture does not allow.
    ranks_.Replay(/*digest=*/0, record, recording.inputs.front());
    recording.output.reset();
    ranks_.Settle();
    stream.synchronize();
    recording.graph = std::make_unique<at::cuda::CUDAGraph>();
    // The capture mode is thread-local, because the watchdog's thread keeps querying CUDA events.
    recording.graph->capture_begin(
        first_ == nullptr ? at::cuda::graph_pool_handle() : first_->graph->pool(),
        cudaStreamCaptureModeThreadLocal);
    absl::Status status = Catch(record);
    // The worker process is reused after the job recovers, so it must not be left capturing.
    status.Update(Catch([&] { recording.graph->capture_end(); }));
    if (!status.ok())
      throw StatusError(
          WithHint(status, "`rollout.cuda_graphs: false` decodes without CUDA graphs."));
  }
#endif
  if (first_ == nullptr) first_ = &recording;
}

at::Tensor CudaGraphCache::Run(Function function, at::TensorList inputs,
                               const std::function<void(at::TensorList)>& make_harmless) {
  std::vector<int64_t> shapes;
  for (const at::Tensor& input : inputs)
    shapes.insert(shapes.end(), input.sizes().begin(), input.sizes().end());
  std::unique_ptr<Recording>& recording = by_shapes_[shapes];
  const bool is_new = recording == nullptr;
  const auto upload = [&] {
    for (size_t i = 0; i < inputs.size(); ++i)
      recording->inputs[i].copy_(inputs[i], /*non_blocking=*/true);
  };
  if (is_new) {
    recording = std::make_unique<Recording>();
    for (const at::Tensor& input : inputs)
      recording->inputs.push_back(at::empty_like(input, device_));
    upload();
    if (make_harmless) make_harmless(recording->inputs);
    Record(function, *recording);
  }
  if (!is_new || make_harmless) upload();
#if RANKHERD_WITH_CUDA
  if (recording->graph != nullptr) {
    ranks_.Replay(recording->collectives, [&] { recording->graph->replay(); }, recording->output);
    return recording->output;
  }
#endif
  return function(recording->inputs);
}

}  // namespace rankherd
