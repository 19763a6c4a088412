// Runs one function again and again as CUDA graphs, so that the host launches it at a stroke.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "collectives/torch.h"

namespace rankherd {

// There is a graph for each set of its inputs' shapes. On the CPU the function is simply called,
// with the same fixed buffers that a graph would read.
class CudaGraphCache {
 public:
  // It must not wait for the device, copy from the host or join a collective. Calling it twice must
  // come to the same as calling it once.
  using Function = absl::FunctionRef<at::Tensor(at::TensorList)>;

  CudaGraphCache();
  ~CudaGraphCache();

  // `function` computes the same in every call. The result is valid until the next.
  at::Tensor Run(Function function, at::TensorList inputs);

 private:
  struct Recording;

  void Record(Function function, Recording& recording);

  std::map<std::vector<int64_t>, std::unique_ptr<Recording>> by_shapes_;
  // Later graphs share its memory.
  Recording* first_ = nullptr;
};

}  // namespace rankherd
