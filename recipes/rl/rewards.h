// This file compares the rewards of several responses.
#pragma once

#include <algorithm>
#include <cmath>
#include <span>

namespace rankherd {

// Returns whether at least two of the finite rewards differ.
inline bool RewardsDiffer(std::span<const double> rewards) {
  const auto is_finite = [](double reward) { return std::isfinite(reward); };
  const auto first = std::ranges::find_if(rewards, is_finite);
  return std::ranges::any_of(rewards,
                             [&](double reward) { return is_finite(reward) && reward != *first; });
}

}  // namespace rankherd
