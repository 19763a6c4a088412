#include "driver/validation.h"

#include <cmath>
#include <limits>
#include <numeric>

#include "absl/strings/str_format.h"
#include "common/text.h"
#include "driver/series.h"
#include "re2/re2.h"

namespace rankherd {
namespace {

// Beyond any round of a step.
constexpr uint64_t kValidationSalt = 1 << 20;
// A batch has so many samples, or as many as a step's.
constexpr int kLeastBatchSamples = 256;

Order ValidationOrder(const v1::JobSpec::Validation& settings, wire::Sampling sampling, int step) {
  const bool greedy = settings.temperature() == 0;
  sampling.set_temperature(greedy ? 1 : settings.temperature());
  sampling.set_top_k(greedy ? 1 : 0);
  sampling.set_top_p(1);
  return {.step = step,
          .prompts = {},
          .group_size = settings.samples(),
          .sampling = std::move(sampling),
          .salt = kValidationSalt,
          .scoring_phase = "validate"};
}

void Tally(const Batch& batch, int group_size, std::map<std::string, Series>& figures) {
  for (const Sample& sample : batch.samples) {
    const auto series = [&](std::string_view section, std::string_view name) -> Series& {
      return figures[absl::StrCat(section, "/", batch.prompts[sample.prompt].source, "/", name,
                                  "/mean@", group_size)];
    };
    Series& rewards = series("val-core", "reward");
    if (sample.scored()) rewards.Add(sample.reward);
    series("val-aux", "unscored").Add(sample.scored() ? 0 : 1);
    series("val-aux", "failed").Add(sample.score.failure().empty() ? 0 : 1);
    series("val-aux", "response_length").Add(sample.completion.tokens_size());
    for (const auto& [name, value] : sample.score.figures()) series("val-aux", name).Add(value);
  }
}

}  // namespace

bool ValidatesAfter(int step, const GrpoContext& context) {
  const int every = context.spec.validation().every();
  return context.spec.data().has_validation() &&
         (step == context.total_steps || (every > 0 && step % every == 0));
}

absl::StatusOr<std::optional<Metrics>> Validate(const GrpoContext& context, Sampler& sampler,
                                                const stored::Checkpoint& state, GoOn go_on) {
  const v1::JobSpec& spec = context.spec;
  const int rows = context.inputs.prompt_count(Split::kValidation);
  const int step_samples = spec.data().prompts_per_step() * spec.grpo().samples_per_prompt();
  const int at_once =
      std::max(1, std::max(kLeastBatchSamples, step_samples) / spec.validation().samples());
  context.job.SetPhase(state.step(), "validate");
  RH_TRY(sampler.Sync(state.weight_version()));

  const FailureBudget budget = sampler.NewBudget(static_cast<int>(std::min<int64_t>(
      int64_t{rows} * spec.validation().samples(), std::numeric_limits<int>::max())));
  std::map<std::string, Series> figures;
  for (int first = 0; first < rows; first += at_once) {
    RH_ASSIGN(const bool wanted, go_on());
    if (!wanted) return std::nullopt;
    std::vector<int> indices(std::min(at_once, rows - first));
    std::iota(indices.begin(), indices.end(), first);
    Order order = ValidationOrder(spec.validation(), sampler.Settings(), state.step());
    order.budget = budget;
    RH_ASSIGN(order.prompts, context.inputs.Prompts(Split::kValidation, indices));
    RH_ASSIGN(const Batch batch, sampler.Collect(std::move(order)));
    Tally(batch, spec.validation().samples(), figures);
  }
  Metrics metrics = Metrics::object();
  for (const auto& [name, series] : figures) metrics[name] = series.mean();
  return metrics;
}

std::string DescribeValidation(int step, const Metrics& metrics) {
  static constexpr LazyRE2 kReward = {R"((?s)val-core/(.*)/reward/mean@(\d+))"};
  std::string line = absl::StrCat("validation after step ", step, ":");
  for (const auto& [name, value] : metrics.items()) {
    std::string source;
    std::string samples;
    if (!RE2::FullMatch(name, *kReward, &source, &samples)) continue;
    const double reward = value;
    absl::StrAppend(&line, "  ", source, " ",
                    std::isnan(reward) ? "no score" : absl::StrFormat("%.3f", reward));
    const double failed = metrics[absl::StrCat("val-aux/", source, "/failed/mean@", samples)];
    if (failed > 0) absl::StrAppendFormat(&line, " (a reward failed on %.3g%%)", 100 * failed);
  }
  return Clipped(line, 1000);
}

}  // namespace rankherd
