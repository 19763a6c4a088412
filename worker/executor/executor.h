// This file runs one rank's share of the micro-batches through its pipeline stage, block by block,
// on the calling thread.
//
// Autograd sees one block at a time, and uses no threads or hooks. So all-gathers, recomputation,
// sends and reductions happen in a fixed order that depends on neither the device nor the data. All
// ranks of the mesh must call these functions together. They throw on a malformed micro-batch.
// For a model with a value or score head, that head's outputs take the place of the log-probs, and
// there are no entropies.
#pragma once

#include <cstddef>
#include <vector>

#include "absl/functional/function_ref.h"
#include "batch/batch_images.h"
#include "rankherd/wire/model.pb.h"
#include "worker/memory/weights.h"
#include "worker/parallel/gradient_sum.h"

namespace rankherd {

using MicroBatches = google::protobuf::RepeatedPtrField<wire::MicroBatch>;

wire::LogProbs ComputeLogProbs(const Weights& weights, const DeviceMesh& mesh,
                               const wire::LogProbsRequest& request);

struct BackwardPass {
  double temperature = 1;
  // Whether to use activation checkpointing: forward keeps only each block's input, and backward
  // recomputes the block.
  bool recompute = false;
  // Returns the scalar loss, given this rank's share of a micro-batch and its targets' log-probs
  // and entropies. The loss is differentiated with respect to both tensors.
  absl::FunctionRef<at::Tensor(const wire::MicroBatch&, const at::Tensor&, const at::Tensor&)> loss;
  // This is called with each block's index and gradient buffer, from the last block to the first,
  // before the gradient is reduced across ranks.
  absl::FunctionRef<void(size_t, const at::Tensor&)> inspect;
  // Whether to add the gradient to the one from earlier passes, instead of replacing that.
  bool accumulate = false;
};

// Runs forward and backward on the 1F1B schedule, and sets `gradients` to the gradient of the loss.
// The last stage returns the log-probs of each micro-batch's targets, with 0 for targets that other
// context-parallel ranks hold.
std::vector<at::Tensor> ForwardAndBackward(const Weights& weights, const DeviceMesh& mesh,
                                           const MicroBatches& batches, const Pixels& pixels,
                                           const BackwardPass& pass, GradientSum& gradients);

// Waits for the mesh's collectives with Settle(), and copies the log-probs into a reply. Only the
// first tensor-parallel rank's reply has values.
wire::LogProbs ReportLogProbs(const DeviceMesh& mesh, at::TensorList by_micro_batch);

}  // namespace rankherd
