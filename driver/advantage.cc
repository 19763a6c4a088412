#include "driver/advantage.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <numeric>

namespace rankherd {

std::vector<double> GroupAdvantages(std::span<const double> rewards) {
  std::vector<double> advantages(rewards.size());
  std::vector<double> scored;
  std::ranges::copy_if(rewards, std::back_inserter(scored),
                       [](double reward) { return std::isfinite(reward); });
  // Compared directly, since the mean of equal numbers can differ from them by rounding.
  if (scored.empty() || std::ranges::min(scored) == std::ranges::max(scored)) return advantages;

  const auto count = static_cast<double>(scored.size());
  const double mean = std::accumulate(scored.begin(), scored.end(), 0.0) / count;
  double squares = 0;
  for (const double reward : scored) squares += (reward - mean) * (reward - mean);
  const double deviation = std::sqrt(squares / (count - 1));
  for (size_t i = 0; i < rewards.size(); ++i) {
    if (std::isfinite(rewards[i])) advantages[i] = (rewards[i] - mean) / (deviation + 1e-6);
  }
  return advantages;
}

}  // namespace rankherd
