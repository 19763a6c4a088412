// Host versions of the operators that have no CPU kernel, or one that does not round as CUDA's
// does.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <string>
#include <vector>

#include "collectives/torch.h"

namespace rankherd::simulated_gpu {

// A call of an operator, with its tensors on the host.
struct HostCall {
  // Arguments are found by name, because their positions change between LibTorch's versions. One
  // that the operator lacks is None.
  c10::IValue operator[](const std::string& name) const;
  // The same for a tensor, in fp32 if it has fewer bits. It is undefined if it was not given.
  at::Tensor Wide(const std::string& name) const;

  c10::OperatorHandle op;
  torch::jit::Stack arguments;
};

// Returns the operator's leading results. The caller rounds them to the types that CUDA gives.
torch::jit::Stack ComputeOnHost(const HostCall& call);

// attention_references.cc defines these.
torch::jit::Stack FlashForward(const HostCall& call);
torch::jit::Stack FlashBackward(const HostCall& call);
torch::jit::Stack EfficientForward(const HostCall& call);
torch::jit::Stack EfficientBackward(const HostCall& call);

}  // namespace rankherd::simulated_gpu
