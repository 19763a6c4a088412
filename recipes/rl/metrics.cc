#include "recipes/rl/metrics.h"

#include <algorithm>
#include <functional>
#include <span>

namespace rankherd {
namespace {

using Json = nlohmann::ordered_json;

void AddRewardMetrics(Json& metrics, const Step& step) {
  Series rewards;
  Series scores;
  Series advantages;
  std::map<std::string, Series> figures;
  for (const Sample& sample : step.samples) {
    for (const auto& [name, value] : sample.score.figures) figures[name].Add(value);
    if (!sample.scored()) continue;
    rewards.Add(sample.reward);
    scores.Add(sample.score.total);
    for (const float advantage : sample.token_advantages) {
      if (sample.has_loss()) advantages.Add(advantage);
    }
    if (!sample.dropped && sample.token_advantages.empty()) advantages.Add(sample.advantage);
  }
  AddSummary(metrics, "critic/rewards", rewards);
  metrics["critic/rewards/unscored"] =
      std::ssize(step.samples) - std::ranges::count_if(step.samples, &Sample::scored);
  metrics["critic/rewards/failed"] = std::ranges::count_if(
      step.samples, [](const Sample& sample) { return !sample.score.failure.empty(); });
  AddSummary(metrics, "critic/score", scores);
  for (const auto& [name, series] : figures) metrics["rewards/" + name + "/mean"] = series.mean();
  AddSummary(metrics, "critic/advantages", advantages);
}

void AddUpdateMetrics(Json& metrics, const Step& step, const v1::JobSpec& job) {
  const auto mean = [&](auto figure) {
    Series series;
    for (const Update& update : step.updates) series.Add(std::invoke(figure, update));
    return series.mean();
  };
  metrics["actor/pg_loss"] = mean(&Update::pg_loss);
  metrics["actor/kl_loss"] = mean(&Update::kl_loss);
  metrics["actor/kl_coef"] = job.grpo().kl_coef();
  metrics["actor/pg_clipfrac"] = mean(&Update::clip_fraction);
  metrics["actor/ppo_kl"] = mean(&Update::ppo_kl);
  metrics["actor/entropy"] = mean(&Update::entropy);
  metrics["actor/grad_norm"] = mean(&Update::grad_norm);
  metrics["actor/lr"] = step.lr;
  metrics["actor/skipped_updates"] = std::ranges::count_if(step.updates, &Update::skipped);
  std::map<std::string, Series> others;
  for (const Update& update : step.updates) {
    for (const auto& [name, value] : update.metrics) others[name].Add(value);
  }
  for (const auto& [name, series] : others) metrics["actor/" + name] = series.mean();
}

void AddEpisodeMetrics(Json& metrics, const Step& step) {
  Series turns;
  std::map<std::string, Series> others;
  for (const Sample& sample : step.samples) {
    const Episode& episode = *sample.completion.episode;
    turns.Add(episode.turns);
    others["tool_calls"].Add(episode.tool_calls);
    others["tool_errors"].Add(episode.tool_errors);
    others["sequences"].Add(static_cast<double>(episode.sequences.size()));
    others["length"].Add(episode.length);
  }
  AddSummary(metrics, "episode/turns", turns);
  for (const auto& [name, series] : others) metrics["episode/" + name + "/mean"] = series.mean();
  metrics["episode/failed"] = std::ranges::count_if(
      step.samples, [](const Sample& one) { return !one.completion.episode->failure.empty(); });
}

// Returns the number of tokens before the sample's first, or 0 for an episode that has no turn.
int64_t PromptLengthOf(const Step& step, const Sample& sample) {
  if (sample.completion.episode == nullptr) return std::ssize(step.PromptOf(sample).tokens);
  const std::vector<Sequence>& sequences = sample.completion.episode->sequences;
  return sequences.empty() ? 0 : std::ssize(sequences.front().prefix->tokens);
}

}  // namespace

void AddSummary(Metrics& metrics, const std::string& name, const Series& series) {
  metrics[name + "/mean"] = series.mean();
  metrics[name + "/max"] = series.max();
  metrics[name + "/min"] = series.min();
}

Metrics StepMetrics(const Step& step, const v1::JobSpec& job) {
  Series prompt_lengths;
  Series response_lengths;
  Series cut_off;
  Series cached_tokens;
  int64_t read_tokens = 0;
  Series drift;
  Series staleness;
  for (const Sample& sample : step.samples) {
    const auto& episode = sample.completion.episode;
    prompt_lengths.Add(static_cast<double>(PromptLengthOf(step, sample)));
    read_tokens += episode != nullptr ? episode->prompt_tokens : PromptLengthOf(step, sample);
    response_lengths.Add(sample.length());
    cut_off.Add(sample.is_truncated() ? 1 : 0);
    cached_tokens.Add(sample.completion.cached_tokens);
    staleness.Add(static_cast<double>(step.weight_version - sample.completion.weight_version));
    for (int i = 0; i < std::ssize(sample.old_logprobs); ++i) {
      drift.Add(
          std::abs(std::exp(sample.completion.logprobs[i]) - std::exp(sample.old_logprobs[i])));
    }
  }

  Json metrics;
  AddRewardMetrics(metrics, step);
  AddUpdateMetrics(metrics, step, job);
  metrics.update(step.more_metrics);
  AddSummary(metrics, "prompt_length", prompt_lengths);
  AddSummary(metrics, "response_length", response_lengths);
  metrics["response_length/clip_ratio"] = cut_off.mean();
  metrics["rollout/prefix_cache_hit_rate"] = cached_tokens.sum() / static_cast<double>(read_tokens);
  if (job.has_episode()) AddEpisodeMetrics(metrics, step);
  metrics["training/rollout_probs_diff_max"] = drift.max();
  metrics["training/rollout_probs_diff_mean"] = drift.mean();
  if (job.rollout().max_staleness() > 0) metrics["training/updates_behind"] = staleness.max();
  if (job.grpo().drop_equal_groups()) {
    metrics["training/dropped_groups"] =
        std::ranges::count_if(step.samples, &Sample::dropped) / job.grpo().samples_per_prompt();
  }
  return metrics;
}

int64_t CountTokens(const Step& step) {
  int64_t tokens = 0;
  for (const Sample& sample : step.samples)
    tokens += PromptLengthOf(step, sample) + sample.spent_tokens();
  return tokens;
}

}  // namespace rankherd
