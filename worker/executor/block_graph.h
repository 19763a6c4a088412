// BlockGraph holds the autograd graph of one block of the model, detached from the blocks before
// and after it.
#pragma once

#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "worker/memory/weights.h"

namespace rankherd {

class BlockGraph {
 public:
  // Runs the block forward, and records its graph. `run` must compute the block from `params` and
  // from its own argument, which is a detached copy of `input`. `trained` lists the parameters that
  // get a gradient.
  BlockGraph(std::span<const BlockLayout::Parameter> trained, const BlockParams& params,
             const at::Tensor& input, absl::FunctionRef<at::Tensor(const at::Tensor&)> run);

  at::Tensor output() const { return output_.detach(); }

  // Adds the parameters' gradients to `gradients`, and returns the gradient of the block's input.
  at::Tensor Backward(const at::Tensor& output_gradient, const BlockParams& gradients) const;

 private:
  std::vector<Param> ids_;
  // The graph's leaves: the parameters in the order of `ids_`, and then the input.
  std::vector<at::Tensor> leaves_;
  at::Tensor output_;
};

}  // namespace rankherd
