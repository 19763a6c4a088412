// How much better each response to a prompt is than its siblings.
#pragma once

#include <span>
#include <vector>

#include "recipes/grpo/variant.h"

namespace rankherd {

// Of the scored rewards of one prompt, of which at least two differ.
struct GroupRewards {
  double count;
  double mean;
  // With n-1.
  double deviation;
};

using Estimator = double(double reward, const GroupRewards& group);

// The choices for grpo.advantage.
std::span<const Variant<Estimator>> Estimators();

// Whether at least two finite rewards differ.
bool RewardsDiffer(std::span<const double> rewards);

// A reward that is not finite is unscored: it stays out of the baseline, and gets 0. So do all,
// unless they differ.
std::vector<double> GroupAdvantages(std::span<const double> rewards,
                                    std::string_view estimator = "grpo");

}  // namespace rankherd
