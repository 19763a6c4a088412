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

// MoeLayer is differentiable. With grouped GEMMs, the host does not wait for the routing, except to
// size buffers: those of the all-to-alls with `ep`, and otherwise those of a batch that is larger
// than a decoding batch, if tensor parallelism divides the experts.
class MoeLayer {
 public:
  MoeLayer(const WeightLayout& layout, const DeviceMesh& mesh)
      : layout_(layout),
        parallel_(mesh),
        ranks_(mesh.experts),
        expert_parallel_(mesh.shape.ep > 1) {}

  // Returns whether a CUDA graph can capture the decoding of a model whose weights are like `like`.
  static bool IsCapturable(const WeightLayout& layout, const at::Tensor& like);

  // Returns the layer's output, given the norm of the hidden states.
  at::Tensor operator()(const std::string& label, const BlockParams& params,
                        const at::Tensor& normed) const;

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
