#include "worker/rollout/cuda_graph_cache.h"

#include <tuple>

#include "runtime/exception.h"
#include "worker/memory/device.h"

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
#endif
};

CudaGraphCache::CudaGraphCache() = default;

CudaGraphCache::~CudaGraphCache() {
  if (first_ == nullptr) return;
  const at::Device device = first_->inputs.front().device();
  by_shapes_.clear();
  // Nothing else can reuse the graphs' memory pool, so it is returned to the device. Errors are
  // ignored, because the next user of a broken device will report them.
  std::ignore = Catch([&] { ReleaseFreedMemory(device); });
}

void CudaGraphCache::Record([[maybe_unused]] Function function, Recording& recording) {
#if RANKHERD_WITH_CUDA
  if (recording.inputs.front().is_cuda()) {
    // The default stream cannot be captured. All captures share one side stream, because cuBLAS
    // keeps a workspace for each stream that it has seen.
    static const c10::cuda::CUDAStream stream = c10::cuda::getStreamFromPool();
    c10::cuda::getCurrentCUDAStream().synchronize();
    const c10::cuda::CUDAStreamGuard on_stream(stream);
    function(recording.inputs);  // This warm-up call lets libraries initialize before the capture.
    stream.synchronize();
    recording.graph = std::make_unique<at::cuda::CUDAGraph>();
    // The capture mode is thread-local, because the watchdog's thread keeps querying CUDA events.
    recording.graph->capture_begin(
        first_ == nullptr ? at::cuda::graph_pool_handle() : first_->graph->pool(),
        cudaStreamCaptureModeThreadLocal);
    try {
      recording.output = function(recording.inputs);
    } catch (...) {
      // The worker process is reused after the job recovers, so it must not be left capturing.
      std::ignore = Catch([&] { recording.graph->capture_end(); });
      throw;
    }
    recording.graph->capture_end();
  }
#endif
  if (first_ == nullptr) first_ = &recording;
}

at::Tensor CudaGraphCache::Run(Function function, at::TensorList inputs) {
  std::vector<int64_t> shapes;
  for (const at::Tensor& input : inputs)
    shapes.insert(shapes.end(), input.sizes().begin(), input.sizes().end());
  std::unique_ptr<Recording>& recording = by_shapes_[shapes];
  if (recording == nullptr) {
    recording = std::make_unique<Recording>();
    for (const at::Tensor& input : inputs) recording->inputs.push_back(input.clone());
    Record(function, *recording);
  } else {
    for (size_t i = 0; i < inputs.size(); ++i) recording->inputs[i].copy_(inputs[i]);
  }
#if RANKHERD_WITH_CUDA
  if (recording->graph != nullptr) {
    recording->graph->replay();
    return recording->output;
  }
#endif
  return function(recording->inputs);
}

}  // namespace rankherd
