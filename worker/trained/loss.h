// This file computes the loss of one micro-batch. A policy's loss is its objective, with importance
// weights, a KL term and an entropy term.
#pragma once

#include <map>
#include <string>

#include "collectives/torch.h"
#include "rankherd/wire/trained_model.pb.h"
#include "worker/parallel/process_group.h"

namespace rankherd {

// Each tensor is a scalar: this rank's contribution to a sum over all targets of a call.
struct LossTerms {
  at::Tensor total;
  // "pg_loss", "kl_loss" and "vf_loss" are weighted by the targets' weights. The others add up to
  // means over the targets that have a weight.
  std::map<std::string, at::Tensor> metrics;
};

// Returns the loss and its metrics. `logprobs` and `entropy` are [targets]. The ranks of `context`
// share the micro-batch by context parallelism, and must call this together.
LossTerms PolicyLoss(const at::Tensor& logprobs, const at::Tensor& entropy,
                     const wire::MicroBatch& batch, const wire::BackwardRequest& request,
                     const ProcessGroup& context = {});

// Returns PPO's clipped value loss and its metrics. `values` is [targets].
LossTerms ValueLoss(const at::Tensor& values, const wire::MicroBatch& batch,
                    const wire::BackwardRequest& request);

}  // namespace rankherd
