// Runs one rank's share of micro-batches through its stage block by block, on the calling thread.
//
// Autograd sees one block at a time and has no threads or hooks. So gathers, recomputation, sends
// and reductions happen in a fixed order, on the CPU and on CUDA alike, whatever the data. All
// ranks of the mesh call these together, and throw on a malformed micro-batch.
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
  // Keep only each block's input, and compute the block again during backward.
  bool recompute = false;
  // From the share's targets, their log-probs and their entropies to a scalar. It is differentiated
  // by both.
  absl::FunctionRef<at::Tensor(const wire::MicroBatch&, const at::Tensor&, const at::Tensor&)> loss;
  // Sees each block's buffer, last to first, before other ranks' gradients are added to it.
  absl::FunctionRef<void(size_t, const at::Tensor&)> inspect;
};

// Makes `gradients` those of the loss. On the last stage, returns for each micro-batch the
// log-probs of its targets, with 0 for those of other context ranks.
std::vector<at::Tensor> ForwardAndBackward(const Weights& weights, const DeviceMesh& mesh,
                                           const MicroBatches& batches, const Pixels& pixels,
                                           const BackwardPass& pass, GradientSum& gradients);

// Settles the mesh, and puts such results into a reply.
wire::LogProbs ReportLogProbs(const DeviceMesh& mesh, at::TensorList by_micro_batch);

}  // namespace rankherd
