// A layer's mixture of experts: each token goes through those that its router scores highest.
//
// No token is dropped, and an expert may get none. A rank has whole experts. With `ep`, it routes
// its own tokens, and sends each to its experts' ranks and back by all-to-all. Without, every
// tensor-parallel rank routes all tokens, and adds its own experts' terms to the sum.
#pragma once

#include <string>

#include "worker/memory/weights.h"
#include "worker/parallel/tensor_parallel.h"

namespace rankherd {

// Differentiable. The host waits for the device once in each layer, to learn the counts of tokens.
class ExpertMixture {
 public:
  ExpertMixture(const WeightLayout& layout, const DeviceMesh& mesh)
      : layout_(layout), parallel_(mesh), ranks_(mesh.experts), dispatches_(mesh.shape.ep > 1) {}

  // What is to be added to the stream.
  at::Tensor operator()(const std::string& label, const BlockParams& params,
                        const at::Tensor& stream) const;

 private:
  struct Routing;

  Routing Route(const at::Tensor& tokens, const at::Tensor& router) const;
  // Both: [tokens, hidden] -> the same. The first leaves out the experts of other ranks.
  at::Tensor ByOwnExperts(const BlockParams& params, const at::Tensor& tokens) const;
  at::Tensor ByAllExperts(const std::string& label, const BlockParams& params,
                          const at::Tensor& tokens) const;

  const WeightLayout& layout_;
  const TensorParallel parallel_;
  const ProcessGroup ranks_;
  const bool dispatches_;
};

}  // namespace rankherd
