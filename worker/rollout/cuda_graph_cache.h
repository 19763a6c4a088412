// CudaGraphCache captures a function as CUDA graphs and replays them, so that the host launches all
// of the function's kernels with one call.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "worker/parallel/process_group.h"

namespace rankherd {

// The cache has one graph for each combination of input shapes. On the CPU it simply calls the
// function, with the same static input buffers that a graph would read.
class CudaGraphCache {
 public:
  // A Function must be capturable: it must not synchronize with the device or copy from the host.
  // A warm-up call precedes the capture, so the function runs twice for a new combination of
  // shapes.
  using Function = absl::FunctionRef<at::Tensor(at::TensorList)>;

  // Captures a small graph on a GPU, replays it on new inputs and on a StableBuffer that has been
  // freed and allocated again, and returns an error unless it gives what ATen gives.
  static absl::Status TryOn(at::Device device);

  // Functions may run collectives in `ranks`, whose members must then make the same calls here.
  explicit CudaGraphCache(at::Device device, ProcessGroup ranks = {});
  ~CudaGraphCache();

  // Returns the result of `function` on `inputs`, which is valid until the next call. Every call
  // must pass a function that computes the same thing. The inputs may be on the host, and the
  // function gets copies of them on the device. If the function is not idempotent, `make_harmless`
  // must change those copies so that the warm-up call has no effect.
  at::Tensor Run(Function function, at::TensorList inputs,
                 const std::function<void(at::TensorList)>& make_harmless = nullptr);

 private:
  struct Recording;

  void Record(Function function, Recording& recording);

  const at::Device device_;
  const ProcessGroup ranks_;
  std::map<std::vector<int64_t>, std::unique_ptr<Recording>> by_shapes_;
  // The first graph that was captured. Later graphs share its memory pool.
  Recording* first_ = nullptr;
};

}  // namespace rankherd
