// AdamW on fp32 weights, with the gradient's norm clipped.
#pragma once

#include "rankherd/wire/actors.pb.h"
#include "worker/model/weights.h"

namespace rankherd {

// For whatever part of the model `weights` is.
class AdamW {
 public:
  AdamW(const Weights& weights, v1::JobSpec::Optimizer settings);

  // `norm` is that of the whole model's gradient, and finite. Clips `gradients` in place.
  void Step(Weights& weights, Weights& gradients, double norm);

 private:
  const v1::JobSpec::Optimizer settings_;
  const Weights first_moments_;
  const Weights second_moments_;
  // A scalar on the weights' device, as the fused kernel wants it.
  const at::Tensor steps_;
};

}  // namespace rankherd
