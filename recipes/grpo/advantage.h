// This file computes advantages: how much better each response is than the others to the same
// prompt.
#pragma once

#include <span>
#include <vector>

#include "recipes/rl/rewards.h"
#include "recipes/rl/variant.h"

namespace rankherd {

// The statistics of the finite rewards of one prompt's responses. At least two of the rewards
// differ.
struct GroupRewards {
  double count;
  double mean;
  // The sample standard deviation, which divides by count - 1.
  double deviation;
};

using Estimator = double(double reward, const GroupRewards& group);

// Returns the advantage estimators that the job key grpo.advantage can select.
std::span<const Variant<Estimator>> Estimators();

// Returns the advantage of each response to one prompt. A reward that is not finite means that the
// response is unscored: it is left out of the baseline, and its advantage is 0. If no two finite
// rewards differ, all advantages are 0.
std::vector<double> GroupAdvantages(std::span<const double> rewards,
                                    std::string_view estimator = "grpo");

}  // namespace rankherd
