#include "driver/metrics.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <functional>
#include <numeric>
#include <span>

#include "plan/gangs.h"

namespace rankherd {
namespace {

using Json = nlohmann::ordered_json;

class Series {
 public:
  void Add(double value) { values_.push_back(value); }

  double sum() const { return std::accumulate(values_.begin(), values_.end(), 0.0); }
  double mean() const { return sum() / static_cast<double>(values_.size()); }
  double max() const { return values_.empty() ? NAN : std::ranges::max(values_); }

  void WriteTo(Json& metrics, const std::string& name) const {
    metrics[name + "/mean"] = mean();
    metrics[name + "/max"] = max();
    metrics[name + "/min"] = values_.empty() ? NAN : std::ranges::min(values_);
  }

 private:
  std::vector<double> values_;
};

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
  metrics["actor/lr"] = job.optimizer().lr();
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

Json StepMetrics(const Step& step, const v1::JobSpec& job) {
  Series rewards;
  Series advantages;
  Series prompt_lengths;
  Series response_lengths;
  Series cut_off;
  Series drift;
  for (const Sample& sample : step.samples) {
    if (sample.scored()) {
      rewards.Add(sample.reward);
      advantages.Add(sample.advantage);
    }
    prompt_lengths.Add(static_cast<double>(step.prompts[sample.prompt].tokens.size()));
    response_lengths.Add(sample.completion.tokens_size());
    cut_off.Add(sample.completion.stopped() ? 0 : 1);
    for (int i = 0; i < sample.completion.logprobs_size(); ++i) {
      drift.Add(
          std::abs(std::exp(sample.completion.logprobs(i)) - std::exp(sample.old_logprobs[i])));
    }
  }

  Json metrics = {{"step", step.number}};
  rewards.WriteTo(metrics, "critic/rewards");
  metrics["critic/rewards/unscored"] =
      std::ssize(step.samples) - std::ranges::count_if(step.samples, &Sample::scored);
  advantages.WriteTo(metrics, "critic/advantages");
  AddUpdateMetrics(metrics, step, job);
  prompt_lengths.WriteTo(metrics, "prompt_length");
  response_lengths.WriteTo(metrics, "response_length");
  metrics["response_length/clip_ratio"] = cut_off.mean();
  metrics["training/rollout_probs_diff_max"] = drift.max();
  metrics["training/rollout_probs_diff_mean"] = drift.mean();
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
    };
    lines += line.dump() + "\n";
  }
  return lines;
}

}  // namespace rankherd
