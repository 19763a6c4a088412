#include "recipes/grpo/advantage.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <iterator>
#include <numeric>

namespace rankherd {
namespace {

double Standardized(double reward, const GroupRewards& group) {
  return (reward - group.mean) / (group.deviation + 1e-6);
}

double Centered(double reward, const GroupRewards& group) { return reward - group.mean; }

// In RLOO, the baseline of a sample is the mean reward of the other samples in its group.
double LeaveOneOut(double reward, const GroupRewards& group) {
  return (reward - group.mean) * group.count / (group.count - 1);
}

constexpr auto kEstimators = std::to_array<Variant<Estimator>>(
    {{"grpo", Standardized}, {"dr-grpo", Centered}, {"rloo", LeaveOneOut}});

std::vector<double> FiniteOf(std::span<const double> rewards) {
  std::vector<double> finite;
  std::ranges::copy_if(rewards, std::back_inserter(finite),
                       [](double reward) { return std::isfinite(reward); });
  return finite;
}

}  // namespace

std::span<const Variant<Estimator>> Estimators() { return kEstimators; }

std::vector<double> GroupAdvantages(std::span<const double> rewards, std::string_view estimator) {
  std::vector<double> advantages(rewards.size());
  if (!RewardsDiffer(rewards)) return advantages;

  const std::vector<double> scored = FiniteOf(rewards);
  const auto count = static_cast<double>(scored.size());
  const double mean = std::accumulate(scored.begin(), scored.end(), 0.0) / count;
  double squares = 0;
  for (const double reward : scored) squares += (reward - mean) * (reward - mean);
  const GroupRewards group = {count, mean, std::sqrt(squares / (count - 1))};
  Estimator& estimate = Choose(Estimators(), estimator);
  for (size_t i = 0; i < rewards.size(); ++i) {
    if (std::isfinite(rewards[i])) advantages[i] = estimate(rewards[i], group);
  }
  return advantages;
}

}  // namespace rankherd
