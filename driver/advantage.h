// How much better each response to a prompt is than its siblings.
#pragma once

#include <span>
#include <vector>

namespace rankherd {

// (R - mean) / (std + 1e-6), with the n-1 standard deviation. A reward that is not finite is
// unscored: it stays out of the mean, and gets 0. So do all, if fewer than two differ.
std::vector<double> GroupAdvantages(std::span<const double> rewards);

}  // namespace rankherd
