// This file computes a MoE layer's router, which chooses and weighs the experts of each token.
#pragma once

#include "models/layers/layer_spec.h"
#include "worker/memory/weights.h"

namespace rankherd {

// Both tensors are [tokens, experts per token].
struct ExpertChoices {
  at::Tensor experts;
  // These are in fp32, and differentiable.
  at::Tensor weights;
};

// If `replayed` is defined, its entries other than -1 take the place of the router's own choices.
// The weights always come from the router's scores, so it is trained in either case.
ExpertChoices ChooseExperts(const MoeSpec& spec, const BlockParams& params,
                            const at::Tensor& tokens, const at::Tensor& replayed);

}  // namespace rankherd
