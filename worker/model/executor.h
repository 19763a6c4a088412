// Runs a micro-batch through a model block by block, on the calling thread.
//
// Autograd sees one block at a time and has no threads or hooks, so whatever happens between blocks
// happens in a fixed order, on the CPU and on CUDA alike, whatever the data.
#pragma once

#include <cstddef>

#include "absl/functional/function_ref.h"
#include "rankherd/wire/actors.pb.h"
#include "worker/model/weights.h"

namespace rankherd {

// The log-prob of every target. Throws on a malformed micro-batch.
wire::LogProbs ComputeLogProbs(const Weights& weights, const wire::LogProbsRequest& request);

// Appends a 1-D fp32 tensor.
void AppendLogProbs(wire::LogProbs& logprobs, const at::Tensor& values);

struct BackwardPass {
  double temperature = 1;
  // Keep only each layer's input, and compute the layer again during backward.
  bool recompute = false;
  // From the targets' log-probs to a scalar, differentiably.
  absl::FunctionRef<at::Tensor(const at::Tensor&)> loss;
  // Called for every block, last to first, once this pass has added all that it will to that block.
  absl::FunctionRef<void(size_t)> block_done;
};

// Adds the loss's gradient to `gradients`, which is fp32, and returns the targets' log-probs.
at::Tensor ForwardAndBackward(const Weights& weights, const wire::MicroBatch& batch,
                              const BackwardPass& pass, Weights& gradients);

}  // namespace rankherd
