#include "recipes/ppo/metrics.h"

#include "recipes/rl/metrics.h"

namespace rankherd {

Metrics PpoMetrics(std::span<const Sample> samples, std::span<const CriticUpdate> updates,
                   double critic_lr, bool has_kl_penalty) {
  Series values;
  Series returns;
  Series errors;
  Series kl;
  for (const Sample& sample : samples) {
    if (!sample.has_loss()) continue;
    Series own_kl;
    for (int token = 0; token < sample.length(); ++token) {
      values.Add(sample.values[token]);
      returns.Add(sample.returns[token]);
      errors.Add(sample.returns[token] - sample.values[token]);
      if (has_kl_penalty) own_kl.Add(sample.old_logprobs[token] - sample.ref_logprobs[token]);
    }
    kl.Add(own_kl.mean());
  }
  const auto mean = [&](auto figure) {
    Series series;
    for (const CriticUpdate& update : updates) series.Add(update.*figure);
    return series.mean();
  };

  Metrics metrics = {
      {"critic/vf_loss", mean(&CriticUpdate::loss)},
      {"critic/vf_clipfrac", mean(&CriticUpdate::clip_fraction)},
      {"critic/vf_explained_var", 1 - errors.variance() / (returns.variance() + 1e-5)},
      {"critic/grad_norm", mean(&CriticUpdate::grad_norm)},
      {"critic/lr", critic_lr},
      {"critic/skipped_updates", std::ranges::count_if(updates, &CriticUpdate::skipped)}};
  AddSummary(metrics, "critic/values", values);
  AddSummary(metrics, "critic/returns", returns);
  if (has_kl_penalty) metrics["actor/reward_kl_penalty"] = kl.mean();
  return metrics;
}

}  // namespace rankherd
