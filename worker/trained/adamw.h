// This file implements AdamW on fp32 weights, with gradient clipping by global norm.
#pragma once

#include "rankherd/wire/trained_model.pb.h"
#include "worker/memory/host_memory.h"

namespace rankherd {

// AdamW keeps the optimizer state for the part of the model in `weights`, which may be a ZeRO
// shard.
class AdamW {
 public:
  // If `host` is not null, the optimizer is offloaded: `weights` must be in host memory, and the
  // moments are kept and updated there too. Step() will get its gradients on `gradient_device`.
  AdamW(const Weights& weights, wire::AdamWSettings settings, HostMemory* host,
        at::Device gradient_device);

  // Clips `gradients` in place, and updates `weights`. `norm` is the norm of the whole model's
  // gradient, and must be finite.
  void Step(Weights& weights, Weights& gradients, double norm, double lr);

  const Weights& first_moments() const { return first_moments_; }
  const Weights& second_moments() const { return second_moments_; }
  int64_t steps() const { return static_cast<int64_t>(steps_.item<float>()); }
  void set_steps(int64_t steps) { steps_.fill_(steps); }

 private:
  const wire::AdamWSettings settings_;
  const Weights first_moments_;
  const Weights second_moments_;
  // The step count. The fused kernel needs it as a scalar tensor on the weights' device.
  const at::Tensor steps_;
  // A pinned buffer through which each block's gradient is copied from the GPU to the host. It is
  // undefined if the gradients are on the same device as the weights.
  at::Tensor staging_;
};

}  // namespace rankherd
