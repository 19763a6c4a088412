// The GRPO loss of one micro-batch.
#pragma once

#include "collectives/torch.h"
#include "rankherd/wire/policy.pb.h"
#include "worker/parallel/process_group.h"

namespace rankherd {

// Scalars, each this rank's term of a sum over all targets of an update.
struct LossTerms {
  // By the targets' weights.
  at::Tensor total;
  at::Tensor policy_gradient;
  at::Tensor kl;
  // Means over tokens.
  at::Tensor clip_fraction;
  at::Tensor ppo_kl;
  at::Tensor entropy;
};

// logprobs, entropy: [targets]. The ranks of `context` share the micro-batch, and call together.
LossTerms GrpoLoss(const at::Tensor& logprobs, const at::Tensor& entropy,
                   const wire::MicroBatch& batch, const wire::BackwardRequest& settings,
                   const ProcessGroup& context = {});

}  // namespace rankherd
