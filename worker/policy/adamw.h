// AdamW on fp32 weights, with the gradient's norm clipped.
#pragma once

#include <vector>

#include "rankherd/wire/actors.pb.h"
#include "worker/model/weights.h"

namespace rankherd {

double GradientNorm(const Weights& gradients);

class AdamW {
 public:
  AdamW(const Weights& weights, v1::JobSpec::Optimizer settings);

  // Leaves everything as it is if the gradient is not finite. Clips `gradients` in place.
  wire::UpdateReply Step(Weights& weights, Weights& gradients);

 private:
  const v1::JobSpec::Optimizer settings_;
  const Weights first_moments_;
  const Weights second_moments_;
  // A scalar on the weights' device, as the fused kernel wants it.
  const at::Tensor steps_;
};

}  // namespace rankherd
