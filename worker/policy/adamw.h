// AdamW on fp32 weights, with the gradient's norm clipped.
#pragma once

#include "rankherd/wire/policy.pb.h"
#include "worker/memory/host_memory.h"

namespace rankherd {

// For whatever part of the model `weights` is.
class AdamW {
 public:
  // With `host`, which is where `weights` then are too, it works there. Gradients will be on
  // `gradient_device`.
  AdamW(const Weights& weights, wire::AdamWSettings settings, HostMemory* host,
        at::Device gradient_device);

  // `norm` is that of the whole model's gradient, and finite. Clips `gradients` in place.
  void Step(Weights& weights, Weights& gradients, double norm, double lr);

  const Weights& first_moments() const { return first_moments_; }
  const Weights& second_moments() const { return second_moments_; }
  int64_t steps() const { return static_cast<int64_t>(steps_.item<float>()); }
  void set_steps(int64_t steps) { steps_.fill_(steps); }

 private:
  const wire::AdamWSettings settings_;
  const Weights first_moments_;
  const Weights second_moments_;
  // A scalar on the weights' device, as the fused kernel wants it.
  const at::Tensor steps_;
  // Pinned memory through which each block's gradient comes from a GPU to the host. It is undefined
  // where gradients are beside the weights.
  at::Tensor staging_;
};

}  // namespace rankherd
