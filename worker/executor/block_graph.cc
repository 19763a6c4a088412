#include "worker/executor/block_graph.h"

#include <torch/csrc/autograd/autograd.h>

#include "worker/memory/device.h"

namespace rankherd {

BlockGraph::BlockGraph(const BlockLayout& layout, const BlockParams& params,
                       const at::Tensor& input,
                       absl::FunctionRef<at::Tensor(const at::Tensor&)> run) {
  for (const BlockLayout::Parameter& parameter : layout.parameters) {
    if (parameter.id == Param::kUnembedding) continue;  // TargetLogProbs differentiates that.
    ids_.push_back(parameter.id);
    leaves_.push_back(params[parameter.id].requires_grad_());
  }
  leaves_.push_back(input.detach().requires_grad_());
  output_ = run(leaves_.back());
}

at::Tensor BlockGraph::Backward(const at::Tensor& output_gradient,
                                const BlockParams& gradients) const {
  ReportProgressOn(output_.device());
  // Linear() adds to these itself.
  for (size_t i = 0; i < ids_.size(); ++i) leaves_[i].mutable_grad() = gradients[ids_[i]];
  // Of the ranks that have the bias of a sum over them, only one adds it.
  const std::vector<at::Tensor> found =
      torch::autograd::grad({output_}, leaves_, {output_gradient}, /*retain_graph=*/false,
                            /*create_graph=*/false, /*allow_unused=*/true);
  for (size_t i = 0; i < ids_.size(); ++i) {
    if (found[i].defined()) gradients[ids_[i]].add_(found[i]);
  }
  return found.back();
}

}  // namespace rankherd
