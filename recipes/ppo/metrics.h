// This file computes the metrics that PPO has beyond those of GRPO, under the names that verl uses.
#pragma once

#include <span>

#include "recipes/rl/step.h"

namespace rankherd {

struct CriticUpdate : ValueLossResult, UpdateResult {};

Metrics PpoMetrics(std::span<const Sample> samples, std::span<const CriticUpdate> updates,
                   double critic_lr, bool has_kl_penalty);

}  // namespace rankherd
