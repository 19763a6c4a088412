// This file computes generalized advantage estimates (GAE), as verl does.
#pragma once

#include <span>

#include "recipes/rl/step.h"

namespace rankherd {

struct GaeSettings {
  double gamma = 1;
  double lam = 1;
  // Each token's reward is lowered by this times its old log-prob minus its reference log-prob.
  double kl_coef = 0;
};

// Gives each sample its `returns` and `token_advantages`, from its `reward` and its `values`. The
// reward is paid for the last token, after which the value is 0. The advantages are then whitened
// over the tokens of all samples that have a loss. The other samples get zeros.
void AddGae(std::span<Sample> samples, const GaeSettings& settings);

}  // namespace rankherd
