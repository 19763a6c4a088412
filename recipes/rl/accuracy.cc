#include "recipes/rl/accuracy.h"

#include <map>

#include "recipes/rl/series.h"

namespace rankherd {
namespace {

// This is the normal distribution's quantile for a two-sided interval of 95%.
constexpr double kZ = 1.959963984540054;

}  // namespace

Estimate EstimateOf(std::span<const double> values) {
  if (values.empty()) return {};
  Series series;
  for (const double value : values) series.Add(value);
  const double mean = series.mean();
  const auto count = static_cast<double>(values.size());
  if (std::ranges::all_of(values, [](double value) { return value == 0 || value == 1; })) {
    const double prior = kZ * kZ / count;
    const double centre = (mean + prior / 2) / (1 + prior);
    const double reach = kZ * std::sqrt((mean * (1 - mean) + prior / 4) / count) / (1 + prior);
    return {mean, mean == 0 ? 0 : centre - reach, mean == 1 ? 1 : centre + reach};
  }
  if (values.size() == 1) return {.mean = mean};
  const double reach = kZ * std::sqrt(std::max(0.0, series.variance()) / count);
  const bool are_shares = series.min() >= 0 && series.max() <= 1;
  return {mean, std::max(are_shares ? 0 : -HUGE_VAL, mean - reach),
          std::min(are_shares ? 1 : HUGE_VAL, mean + reach)};
}

double PassAt(int k, int responses, int right) {
  double all_wrong = 1;
  for (int drawn = 0; drawn < k && all_wrong > 0; ++drawn)
    all_wrong *= static_cast<double>(responses - right - drawn) / (responses - drawn);
  return 1 - all_wrong;
}

const std::string* PredictionOf(const Sample& sample) {
  for (const auto& [name, note] : sample.score.notes) {
    if (name.ends_with("/pred")) return &note;
  }
  return nullptr;
}

double MajorityVote(std::span<const Sample> samples, double pass_reward) {
  std::map<std::string_view, int> votes;
  int most = 0;
  for (const Sample& sample : samples) {
    if (const std::string* prediction = PredictionOf(sample))
      most = std::max(most, ++votes[*prediction]);
  }
  Series winners;
  for (const Sample& sample : samples) {
    const std::string* prediction = PredictionOf(sample);
    if (prediction != nullptr && votes[*prediction] == most)
      winners.Add(sample.score.total >= pass_reward ? 1 : 0);
  }
  return most > 0 ? winners.mean() : 0;
}

}  // namespace rankherd
