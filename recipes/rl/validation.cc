#include "recipes/rl/validation.h"

#include <cmath>
#include <limits>
#include <map>

#include "absl/strings/str_format.h"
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

struct SourceTally {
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
};

using Tallies = std::map<std::string, SourceTally>;

Sampling ValidationSampling(const v1::JobSpec::Validation& settings, Sampling sampling, int step) {
  const bool greedy = settings.temperature() == 0;
  sampling.samples_per_prompt = settings.samples();
  sampling.temperature = greedy ? 1 : settings.temperature();
  sampling.top_k = greedy ? 1 : 0;
  sampling.top_p = 1;
  sampling.min_p = 0;
  sampling.step = step;
  sampling.round = kValidationRound;
  return sampling;
}

Metrics MetricsOf(const Tallies& tallies, int samples) {
  Metrics metrics = Metrics::object();
  for (const auto& [source, tally] : tallies) {
    metrics[absl::StrCat("val-core/", source, "/reward/mean@", samples)] = tally.rewards.mean();
    for (const auto& [name, series] : tally.others)
      metrics[absl::StrCat("val-aux/", source, "/", name, "/mean@", samples)] = series.mean();
  }
  return metrics;
}

std::string Summary(const Tallies& tallies, int step) {
  std::string line = absl::StrCat("validation after step ", step, ":");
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
    for (const int64_t id : ids) {
      while (!pipeline.HasReached(id, GroupPipeline::Stage::kScored))
        RH_TRY(pipeline.Advance(GroupPipeline::Stage::kScored));
      const Group group = pipeline.Take(id);
      for (const Sample& sample : group.samples) tallies[group.prompt.source].Add(sample);
    }
  }
  training.job().Say(Summary(tallies, step));
  return MetricsOf(tallies, samples);
}

}  // namespace rankherd
