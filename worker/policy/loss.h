// The GRPO loss of one micro-batch.
#pragma once

#include "collectives/torch.h"
#include "rankherd/wire/actors.pb.h"

namespace rankherd {

// Scalars, each a sum over targets by their weights.
struct LossTerms {
  at::Tensor total;
  at::Tensor policy_gradient;
  at::Tensor kl;
  at::Tensor clip_fraction;
  at::Tensor ppo_kl;
  at::Tensor entropy;
};

// logprobs, entropy: [targets]
LossTerms GrpoLoss(const at::Tensor& logprobs, const at::Tensor& entropy,
                   const wire::MicroBatch& batch, const wire::BackwardRequest& settings);

}  // namespace rankherd
