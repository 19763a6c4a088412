#include "recipes/rl/reporter.h"

#include <algorithm>
#include <span>

#include "absl/time/clock.h"

namespace rankherd {
namespace {

constexpr size_t kSampledPrompts = 3;
// Only the end of a long prompt is shown. The end holds the question, while the start is usually
// the same in all prompts.
constexpr size_t kShownPromptTokens = 400;
// Sample responses are reported at most once in this period, because nobody can read them faster.
constexpr absl::Duration kSamplePeriod = absl::Seconds(2);

}  // namespace

absl::StatusOr<v1::StepReport> Reporter::Report(const Step& step, const Metrics& metrics) {
  v1::StepReport report;
  std::vector<std::pair<std::string, std::string>> curves = {
      {"reward", "critic/rewards/mean"},
      {"KL", "actor/kl_loss"},
      {"response length", "response_length/mean"}};
  std::ranges::copy(step.more_curves, std::back_inserter(curves));
  for (const auto& [name, metric] : curves) {
    v1::StepReport::Figure& curve = *report.add_curves();
    curve.set_name(name);
    curve.set_value(metrics[metric]);
  }
  *report.add_figures() = report.curves(0);
  if (step.number == training_.total_steps() || absl::Now() - sampled_at_ >= kSamplePeriod)
    RH_TRY(AddSamples(step, report));
  return report;
}

// Adds to `report` the best and the worst response to each of the step's first few prompts.
absl::Status Reporter::AddSamples(const Step& step, v1::StepReport& report) {
  sampled_at_ = absl::Now();
  const size_t group_size = step.samples.size() / step.prompts.size();
  std::vector<std::span<const int32_t>> prompts;
  for (size_t group = 0; group < std::min(step.prompts.size(), kSampledPrompts); ++group) {
    const std::span<const int32_t> tokens = step.PromptOf(step.samples[group * group_size]).tokens;
    prompts.push_back(tokens.last(std::min(tokens.size(), kShownPromptTokens)));
  }
  RH_ASSIGN(const std::vector<std::string> texts, training_.data().Decode(prompts));

  for (size_t prompt = 0; prompt < texts.size(); ++prompt) {
    const auto [worst, best] = std::ranges::minmax_element(
        std::span(step.samples).subspan(prompt * group_size, group_size), {},
        [](const Sample& sample) { return sample.scored() ? sample.reward : -HUGE_VAL; });
    for (const auto sample : best == worst ? std::vector{best} : std::vector{best, worst}) {
      v1::StepReport::Sample& shown = *report.add_samples();
      shown.set_prompt(texts[prompt]);
      shown.set_response(sample->score.text);
      if (sample->scored()) shown.set_reward(sample->reward);
    }
  }
  return absl::OkStatus();
}

}  // namespace rankherd
