#include "worker/executor/block_graph.h"

#include <torch/csrc/autograd/autograd.h>

#include "worker/memory/device.h"

namespace rankherd {

BlockGraph::BlockGraph(std::span<const BlockLayout::Parameter> trained, const BlockParams& params,
                       const at::Tensor& input,
                       absl::FunctionRef<at::Tensor(const at::Tensor&)> run) {
  for (const BlockLayout::Parameter& parameter : trained) {
    // TargetLogProbs computes the unembedding's gradient itself.
    if (parameter.id == Param::kUnembedding) continue;
    ids_.push_back(parameter.id);
    leaves_.push_back(params[parameter.id].requires_grad_());
  }
  leaves_.push_back(input.detach().requires_grad_());
  output_ = run(leaves_.back());
}

at::Tensor BlockGraph::Backward(const at::Tensor& output_gradient,
                                const BlockParams& gradients) const {
  ReportProgressOn(output_.device());
  // Linear() and the norms accumulate directly into a weight's grad(), so that must point at the
  // gradient buffer.
  for (size_t i = 0; i < ids_.size(); ++i) leaves_[i].mutable_grad() = gradients[ids_[i]];
  // Some leaves may be unused: only the first tensor-parallel rank adds a row-parallel bias.
  const std::vector<at::Tensor> found =
      torch::autograd::grad({output_}, leaves_, {output_gradient}, /*retain_graph=*/false,
                            /*create_graph=*/false, /*allow_unused=*/true);
  for (size_t i = 0; i < ids_.size(); ++i) {
    if (found[i].defined()) gradients[ids_[i]].add_(found[i]);
  }
  return found.back();
}

}  // namespace rankherd
