// This file computes a mixture-of-experts (MoE) layer, in which a router sends each token to its
// top-k experts.
//
// Routing is dropless, and an expert may get no tokens. An expert is never split across ranks. With
// expert parallelism (`ep`), each rank routes its own tokens, and all-to-alls carry them to their
// experts' ranks and back. Without it, every tensor-parallel rank routes all tokens and runs its
// own experts, and the ranks' outputs are summed.
#pragma once

#include <string>

#include "worker/memory/weights.h"
#include "worker/parallel/tensor_parallel.h"

namespace rankherd {

// MoeLayer is differentiable. The host synchronizes with the device once per layer, to read how
// many tokens each expert gets.
class MoeLayer {
 public:
  MoeLayer(const WeightLayout& layout, const DeviceMesh& mesh)
      : layout_(layout),
        parallel_(mesh),
        ranks_(mesh.experts),
        expert_parallel_(mesh.shape.ep > 1) {}

  // Returns the layer's output, which the caller adds to `hidden` as the residual connection.
  at::Tensor operator()(const std::string& label, const BlockParams& params,
                        const at::Tensor& hidden) const;

 private:
  struct Routing;

  Routing Route(const at::Tensor& tokens, const at::Tensor& router) const;
  // Both map [tokens, hidden] to [tokens, hidden]. ForwardLocalExperts() returns only the
  // contribution of this rank's experts. ForwardExpertParallel() returns the whole output, by
  // sending the tokens to their experts' ranks.
  at::Tensor ForwardLocalExperts(const BlockParams& params, const at::Tensor& tokens) const;
  at::Tensor ForwardExpertParallel(const std::string& label, const BlockParams& params,
                                   const at::Tensor& tokens) const;

  const WeightLayout& layout_;
  const TensorParallel parallel_;
  const ProcessGroup ranks_;
  const bool expert_parallel_;
};

}  // namespace rankherd
