#include "recipes/ppo/gae.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace rankherd {
namespace {

// Sets the sample's returns, and returns its advantages before whitening.
std::vector<double> Estimate(Sample& sample, const GaeSettings& settings) {
  std::vector<double> advantages(sample.length());
  double advantage = 0;
  double next_value = 0;
  for (int token = sample.length() - 1; token >= 0; --token) {
    double reward = token == sample.length() - 1 ? sample.reward : 0;
    if (settings.kl_coef != 0)
      reward -= settings.kl_coef * (sample.old_logprobs[token] - sample.ref_logprobs[token]);
    const double surprise = reward + settings.gamma * next_value - sample.values[token];
    advantages[token] = advantage = surprise + settings.gamma * settings.lam * advantage;
    next_value = sample.values[token];
    sample.returns[token] = static_cast<float>(advantage + next_value);
  }
  return advantages;
}

}  // namespace

void AddGae(std::span<Sample> samples, const GaeSettings& settings) {
  std::vector<double> all;
  for (Sample& sample : samples) {
    sample.returns = sample.token_advantages = std::vector<float>(sample.length());
    if (sample.has_loss()) std::ranges::copy(Estimate(sample, settings), std::back_inserter(all));
  }
  const auto count = static_cast<double>(all.size());
  const double mean = std::accumulate(all.begin(), all.end(), 0.0) / std::max(1.0, count);
  double squares = 0;
  for (const double advantage : all) squares += (advantage - mean) * (advantage - mean);
  const double deviation = std::sqrt(squares / std::max(1.0, count - 1) + 1e-8);

  auto next = all.begin();
  for (Sample& sample : samples) {
    if (!sample.has_loss()) continue;
    std::vector<float>& own = sample.token_advantages;
    for (float& advantage : own) advantage = static_cast<float>((*next++ - mean) / deviation);
    sample.advantage = std::accumulate(own.begin(), own.end(), 0.0) / sample.length();
  }
}

}  // namespace rankherd
