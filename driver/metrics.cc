#include "driver/metrics.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <functional>
#include <span>

#include "driver/series.h"
#include "plan/gangs.h"

namespace rankherd {
namespace {

using Json = nlohmann::ordered_json;

void AddSummary(Json& metrics, const std::string& name, const Series& series) {
  metrics[name + "/mean"] = series.mean();
  metrics[name + "/max"] = series.max();
  metrics[name + "/min"] = series.min();
}

void AddRewardMetrics(Json& metrics, const Step& step) {
  Series rewards;
  Series scores;
  Series advantages;
  std::map<std::string, Series> figures;
  for (const Sample& sample : step.samples) {
    for (const auto& [name, value] : sample.score.figures()) figures[name].Add(value);
    if (!sample.scored()) continue;
    rewards.Add(sample.reward);
    scores.Add(sample.score.total());
    if (!sample.dropped) advantages.Add(sample.advantage);
  }
  AddSummary(metrics, "critic/rewards", rewards);
  metrics["critic/rewards/unscored"] =
      std::ssize(step.samples) - std::ranges::count_if(step.samples, &Sample::scored);
  metrics["critic/rewards/failed"] = std::ranges::count_if(
      step.samples, [](const Sample& sample) { return !sample.score.failure().empty(); });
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
  metrics["actor/grad_norm"] = mean([](const Update& update) { return update.result.grad_norm(); });
  metrics["actor/lr"] = step.lr;
  metrics["actor/skipped_updates"] = std::ranges::count_if(
      step.updates, [](const Update& update) { return update.result.skipped(); });
}

void AddMemoryMetrics(Json& metrics, const Step& step) {
  Series all;
  for (const auto& [phase, bytes] : step.memory_bytes) {
    const double gibibytes = static_cast<double>(bytes) / (1 << 30);
    metrics["perf/memory_gb/" + phase] = gibibytes;
    all.Add(gibibytes);
  }
  metrics["perf/max_memory_allocated_gb"] = all.max();
}

// Each float with the fewest digits that read back as itself.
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

}  // namespace

Metrics StepMetrics(const Step& step, const v1::JobSpec& job) {
  Series prompt_lengths;
  Series response_lengths;
  Series cut_off;
  Series drift;
  Series staleness;
  for (const Sample& sample : step.samples) {
    prompt_lengths.Add(static_cast<double>(step.prompts[sample.prompt].tokens.size()));
    response_lengths.Add(sample.completion.tokens_size());
    cut_off.Add(sample.completion.stopped() ? 0 : 1);
    staleness.Add(static_cast<double>(step.weight_version - sample.weight_version));
    for (int i = 0; i < std::ssize(sample.old_logprobs); ++i) {
      drift.Add(
          std::abs(std::exp(sample.completion.logprobs(i)) - std::exp(sample.old_logprobs[i])));
    }
  }

  Json metrics = {{"step", step.number}};
  AddRewardMetrics(metrics, step);
  AddUpdateMetrics(metrics, step, job);
  AddSummary(metrics, "prompt_length", prompt_lengths);
  AddSummary(metrics, "response_length", response_lengths);
  metrics["response_length/clip_ratio"] = cut_off.mean();
  metrics["training/rollout_probs_diff_max"] = drift.max();
  metrics["training/rollout_probs_diff_mean"] = drift.mean();
  if (job.rollout().max_staleness() > 0) metrics["training/updates_behind"] = staleness.max();
  if (job.grpo().drop_equal_groups()) {
    metrics["training/dropped_groups"] =
        std::ranges::count_if(step.samples, &Sample::dropped) / job.grpo().samples_per_prompt();
  }
  for (const auto& [phase, time] : step.timings)
    metrics["timing_s/" + phase] = absl::ToDoubleSeconds(time);

  const double tokens = prompt_lengths.sum() + response_lengths.sum();
  metrics["perf/total_num_tokens"] = static_cast<int64_t>(tokens);
  metrics["perf/throughput"] =
      tokens / absl::ToDoubleSeconds(step.timings.at("step")) / TotalSlots(job);
  AddMemoryMetrics(metrics, step);
  return metrics;
}

std::string SampleLines(const Step& step) {
  std::string lines;
  for (const Sample& sample : step.samples) {
    const Prompt& prompt = step.prompts[sample.prompt];
    const Json line = {
        {"step", step.number},
        {"row", prompt.row},
        {"sample", sample.number},
        {"prompt_ids", prompt.tokens},
        {"response_ids", std::span(sample.completion.tokens())},
        {"response", sample.text},
        {"stop", sample.completion.stopped() ? "eos" : "length"},
        {"rollout_logprobs", ShortFloats(sample.completion.logprobs())},
        {"ref_logprobs", sample.ref_logprobs.empty() ? Json() : ShortFloats(sample.ref_logprobs)},
        {"reward", sample.reward},
        {"advantage", sample.advantage},
        {"weight_version", sample.weight_version},
        {"dropped", sample.dropped},
    };
    lines += line.dump() + "\n";
  }
  return lines;
}

}  // namespace rankherd
