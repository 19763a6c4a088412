#include "recipes/rl/metrics.h"

#include <algorithm>
#include <array>
#include <charconv>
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

// Returns `values` as a JSON array in which each float has the shortest decimal form that parses
// back to the same float.
Json ShortFloats(std::span<const float> values) {
  Json list = Json::array();
  for (const float value : values) {
    std::array<char, 32> text{};
    double widened = NAN;
    std::from_chars(text.begin(), std::to_chars(text.begin(), text.end(), value).ptr, widened);
    list.push_back(widened);
  }
  return list;
}

std::string_view NameOf(Completion::Finish finish) {
  if (finish == Completion::Finish::kLength) return "length";
  return finish == Completion::Finish::kStopToken ? "eos" : "string";
}

std::vector<int64_t> VersionOfEachToken(const Completion& completion) {
  std::vector<int64_t> versions;
  for (const auto& [version, tokens] : completion.versions)
    versions.insert(versions.end(), tokens, version);
  return versions;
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
  Series drift;
  Series staleness;
  for (const Sample& sample : step.samples) {
    prompt_lengths.Add(static_cast<double>(step.PromptOf(sample).tokens.size()));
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
  metrics["rollout/prefix_cache_hit_rate"] = cached_tokens.sum() / prompt_lengths.sum();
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
    tokens += std::ssize(step.PromptOf(sample).tokens) + sample.length();
  return tokens;
}

std::vector<Metrics> SampleLines(const Step& step, const v1::JobSpec& job) {
  std::vector<Metrics> lines;
  lines.reserve(step.samples.size());
  for (const Sample& sample : step.samples) {
    const Prompt& prompt = step.PromptOf(sample);
    lines.push_back({
        {"row", prompt.row},
        {"sample", sample.completion.number},
        {"prompt_ids", prompt.tokens},
        {"response_ids", sample.completion.tokens},
        {"response", sample.score.text},
        {"stop", NameOf(sample.completion.finish())},
        {"rollout_logprobs", ShortFloats(sample.completion.logprobs)},
        {"ref_logprobs", sample.ref_logprobs.empty() ? Json() : ShortFloats(sample.ref_logprobs)},
        {"reward", sample.reward},
        {"advantage", sample.advantage},
        {"weight_version", sample.completion.weight_version},
        {"dropped", sample.dropped},
    });
    if (!sample.values.empty()) {
      lines.back().update({{"values", ShortFloats(sample.values)},
                           {"returns", ShortFloats(sample.returns)},
                           {"token_advantages", ShortFloats(sample.token_advantages)}});
    }
    if (job.rollout().max_staleness() > 0)
      lines.back()["token_versions"] = VersionOfEachToken(sample.completion);
  }
  return lines;
}

}  // namespace rankherd
