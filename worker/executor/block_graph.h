// One block's autograd graph, cut off from its neighbours'.
#pragma once

#include <vector>

#include "absl/functional/function_ref.h"
#include "worker/memory/weights.h"

namespace rankherd {

class BlockGraph {
 public:
  // `run` computes the block from `params` and from its argument, which stands for `input`.
  BlockGraph(const BlockLayout& layout, const BlockParams& params, const at::Tensor& input,
             absl::FunctionRef<at::Tensor(const at::Tensor&)> run);

  at::Tensor output() const { return output_.detach(); }

  // Adds to the block's gradients, and returns that of its input.
  at::Tensor Backward(const at::Tensor& output_gradient, const BlockParams& gradients) const;

 private:
  std::vector<Param> ids_;
  // The parameters, then the input.
  std::vector<at::Tensor> leaves_;
  at::Tensor output_;
};

}  // namespace rankherd
