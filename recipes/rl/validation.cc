#include "recipes/rl/validation.h"

#include <cmath>
#include <limits>
#include <map>

#include "absl/strings/str_format.h"
#include "recipes/rl/accuracy.h"
#include "recipes/rl/sample_lines.h"
#include "recipes/rl/series.h"

namespace rankherd {
namespace {

// The sampling round is part of the random seed. Validation uses a round that no training step
// reaches, so its random numbers differ from those of training.
constexpr uint32_t kValidationRound = 1 << 20;
// A validation batch has about this many samples, or as many as a training step if that is more.
constexpr int kMinBatchSamples = 256;
// A validation batch stops growing once its images take this many bytes.
constexpr size_t kFullBatchPixelBytes = 1 << 28;
// The printed summary line takes no more data sources once it has this many bytes.
constexpr size_t kFullLineBytes = 1000;

// Returns the values of k for which pass@k is reported: the powers of two, and `samples`.
std::vector<int> PassCounts(int samples) {
  std::vector<int> counts;
  for (int k = 1; k < samples; k *= 2) counts.push_back(k);
  counts.push_back(samples);
  return counts;
}

struct SourceTally {
  void AddPrompt(std::span<const Sample> samples, double pass_reward) {
    Series own;
    int right = 0;
    for (const Sample& sample : samples) {
      Add(sample);
      if (sample.scored()) own.Add(sample.reward);
      right += sample.score.total >= pass_reward ? 1 : 0;
      has_predictions = has_predictions || PredictionOf(sample) != nullptr;
    }
    if (!std::isnan(own.mean())) prompt_rewards.push_back(own.mean());
    const int count = static_cast<int>(samples.size());
    for (const int k : PassCounts(count)) passes[k].push_back(PassAt(k, count, right));
    votes.push_back(MajorityVote(samples, pass_reward));
  }

  // Returns each figure that has an interval, with its name.
  std::vector<std::pair<std::string, Estimate>> Estimates(int samples) const {
    const Estimate reward = EstimateOf(prompt_rewards);
    // Each scored response counts once, even if a prompt has fewer of them than the others.
    const double shift = rewards.mean() - reward.mean;
    std::vector<std::pair<std::string, Estimate>> all = {
        {absl::StrCat("reward/mean@", samples),
         {rewards.mean(), reward.low + shift, reward.high + shift}}};
    for (const auto& [k, values] : passes)
      all.emplace_back(absl::StrCat("pass@", k), EstimateOf(values));
    if (has_predictions && samples > 1)
      all.emplace_back(absl::StrCat("maj@", samples), EstimateOf(votes));
    return all;
  }

  void Add(const Sample& sample) {
    if (sample.scored()) rewards.Add(sample.reward);
    others["unscored"].Add(sample.scored() ? 0 : 1);
    others["failed"].Add(sample.score.failure.empty() ? 0 : 1);
    others["response_length"].Add(sample.length());
    if (const auto& episode = sample.completion.episode) {
      others["turns"].Add(episode->turns);
      others["tool_calls"].Add(episode->tool_calls);
      others["tool_errors"].Add(episode->tool_errors);
    }
    for (const auto& [name, value] : sample.score.figures) others[name].Add(value);
  }

  Series rewards;
  std::map<std::string, Series> others;
  // These three have a figure for each prompt.
  std::vector<double> prompt_rewards;
  std::map<int, std::vector<double>> passes;
  std::vector<double> votes;
  bool has_predictions = false;
};

using Tallies = std::map<std::string, SourceTally>;

Sampling ValidationSampling(const v1::JobSpec::Validation& settings, Sampling sampling, int step) {
  const bool greedy = settings.temperature() == 0;
  sampling.samples_per_prompt = settings.samples();
  sampling.temperature = greedy ? 1 : settings.temperature();
  sampling.top_k = greedy ? 1 : 0;
  sampling.top_p = greedy ? 1 : settings.top_p();
  sampling.min_p = 0;
  sampling.step = step;
  sampling.round = kValidationRound;
  return sampling;
}

Metrics MetricsOf(const Tallies& tallies, int samples) {
  Metrics metrics = Metrics::object();
  for (const auto& [source, tally] : tallies) {
    for (const auto& [name, estimate] : tally.Estimates(samples)) {
      metrics[absl::StrCat("val-core/", source, "/", name)] = estimate.mean;
      metrics[absl::StrCat("val-interval/", source, "/", name, "/low")] = estimate.low;
      metrics[absl::StrCat("val-interval/", source, "/", name, "/high")] = estimate.high;
    }
    for (const auto& [name, series] : tally.others)
      metrics[absl::StrCat("val-aux/", source, "/", name, "/mean@", samples)] = series.mean();
  }
  return metrics;
}

std::string Summary(const Tallies& tallies, int step) {
  std::string line =
      step == 0 ? "validation before training:" : absl::StrCat("validation after step ", step, ":");
  for (const auto& [source, tally] : tallies) {
    if (line.size() >= kFullLineBytes) return line + "…";
    const double reward = tally.rewards.mean();
    absl::StrAppend(&line, "  ", source.substr(0, kFullLineBytes), " ",
                    std::isnan(reward) ? "no score" : absl::StrFormat("%.3f", reward));
    const double failed = tally.others.at("failed").mean();
    if (failed > 0) absl::StrAppendFormat(&line, " (a reward failed on %.3g%%)", 100 * failed);
  }
  return line;
}

void SayInFull(const Tallies& tallies, int samples, Job& job) {
  for (const auto& [source, tally] : tallies) {
    job.Say(absl::StrCat(source.substr(0, kFullLineBytes), ": ", tally.votes.size(), " prompts × ",
                         samples, ", with 95% intervals"));
    for (const auto& [name, estimate] : tally.Estimates(samples)) {
      job.Say(absl::StrFormat("  %-16s %.3f  (%.3f to %.3f)", name, estimate.mean, estimate.low,
                              estimate.high));
    }
    if (const double failed = tally.others.at("failed").mean(); failed > 0)
      job.Say(absl::StrFormat("  a reward failed on %.3g%% of the responses", 100 * failed));
  }
}

// Reads up to `count` validation prompts, starting at index `first`. It returns fewer if their
// images reach kFullBatchPixelBytes.
absl::StatusOr<std::vector<Prompt>> ReadBatch(Training& training, int first, int count) {
  const int at_once = training.spec().data().prompts_per_step();
  std::vector<Prompt> batch;
  size_t pixel_bytes = 0;
  for (int read = 0; read < count && pixel_bytes < kFullBatchPixelBytes; read += at_once) {
    RH_ASSIGN(std::vector<Prompt> prompts,
              training.data().Read(Dataset::Split::kValidation, first + read,
                                   std::min(at_once, count - read)));
    for (Prompt& prompt : prompts) {
      for (const PromptImage& image : prompt.images) pixel_bytes += image.pixels.size();
      batch.push_back(std::move(prompt));
    }
  }
  return batch;
}

// Scoring waits for the whole batch, because a reward model's rounding depends on what shares a
// call.
absl::Status AwaitGeneration(GroupPipeline& pipeline, const std::vector<int64_t>& ids) {
  for (const int64_t id : ids) {
    while (!pipeline.HasReached(id, GroupPipeline::Stage::kGenerated)) {
      RH_TRY(pipeline.Advance(GroupPipeline::Stage::kGenerated));
      RH_TRY(pipeline.status());
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Metrics> Validate(Training& training, SampleCollector& collector,
                                 GroupPipeline& pipeline, int step) {
  const v1::JobSpec& spec = training.spec();
  const int rows = training.data().size(Dataset::Split::kValidation);
  const int samples = spec.validation().samples();
  const int step_samples = spec.data().prompts_per_step() * spec.grpo().samples_per_prompt();
  const int at_once = std::max(1, std::max(kMinBatchSamples, step_samples) / samples);
  const bool only_evaluates = training.total_steps() == 0;
  RH_TRY(collector.Sync());

  const Sampling sampling =
      ValidationSampling(spec.validation(), training.rollout().job_sampling(), step);
  const FailureBudget budget = training.rewards().NewBudget(static_cast<int>(
      std::min<int64_t>(int64_t{rows} * samples, std::numeric_limits<int>::max())));
  Tallies tallies;
  for (int first = 0; first < rows;) {
    RH_TRY(training.EnterPhase("validate"));
    RH_ASSIGN(std::vector<Prompt> prompts,
              ReadBatch(training, first, std::min(at_once, rows - first)));
    first += static_cast<int>(prompts.size());
    const std::vector<int64_t> ids = pipeline.Launch(std::move(prompts), sampling, budget);
    RH_TRY(AwaitGeneration(pipeline, ids));
    Step batch;
    for (const int64_t id : ids) {
      while (!pipeline.HasReached(id, GroupPipeline::Stage::kScored))
        RH_TRY(pipeline.Advance(GroupPipeline::Stage::kScored));
      Group group = pipeline.Take(id);
      tallies[group.prompt.source].AddPrompt(group.samples, spec.validation().pass_reward());
      for (Sample& sample : group.samples) {
        sample.completion.prompt = static_cast<int>(batch.prompts.size());
        batch.samples.push_back(std::move(sample));
      }
      batch.prompts.push_back(std::move(group.prompt));
    }
    RH_ASSIGN(const std::vector<Metrics> lines, ValidationLines(batch, training));
    RH_TRY(training.LogValidation(lines));
    if (only_evaluates) training.job().ShowProgress(absl::StrCat("evaluated ", first, "/", rows));
  }
  if (only_evaluates) {
    SayInFull(tallies, samples, training.job());
  } else {
    training.job().Say(Summary(tallies, step));
  }
  return MetricsOf(tallies, samples);
}

}  // namespace rankherd
