// This file computes the GRPO loss of one micro-batch.
#pragma once

#include "collectives/torch.h"
#include "rankherd/wire/policy.pb.h"
#include "worker/parallel/process_group.h"

namespace rankherd {

// Each field is a scalar: this rank's contribution to a sum over all targets of an update.
struct LossTerms {
  // These three are sums that are weighted by the targets' weights.
  at::Tensor total;
  at::Tensor policy_gradient;
  at::Tensor kl;
  // These three add up to means over the tokens that have a weight.
  at::Tensor clip_fraction;
  at::Tensor ppo_kl;
  at::Tensor entropy;
};

// Returns the loss and its metrics. `logprobs` and `entropy` are [targets]. The ranks of `context`
// share the micro-batch by context parallelism, and must call this together.
LossTerms GrpoLoss(const at::Tensor& logprobs, const at::Tensor& entropy,
                   const wire::MicroBatch& batch, const wire::BackwardRequest& settings,
                   const ProcessGroup& context = {});

}  // namespace rankherd
