#include "driver/reporter.h"

#include <algorithm>
#include <span>

#include "absl/time/clock.h"
#include "common/status.h"
#include "common/text.h"

namespace rankherd {
namespace {

constexpr size_t kSampledPrompts = 3;
// A prompt's end holds its question, and its start is the same in all.
constexpr size_t kShownPromptTokens = 400;
constexpr size_t kShownResponseBytes = 3990;
// Nobody reads faster.
constexpr absl::Duration kSamplePeriod = absl::Seconds(2);

void AddFigure(google::protobuf::RepeatedPtrField<v1::StepReport::Figure>* figures,
               std::string_view name, double value) {
  v1::StepReport::Figure& figure = *figures->Add();
  figure.set_name(name);
  figure.set_value(value);
}

}  // namespace

absl::StatusOr<v1::StepReport> Reporter::Report(const Step& step,
                                                const nlohmann::ordered_json& metrics) {
  const double seconds = metrics["timing_s/step"];
  // Steps change their pace as responses change their length, so recent ones count most.
  pace_ = pace_ == 0 ? seconds : 0.7 * pace_ + 0.3 * seconds;
  v1::StepReport report;
  report.set_step(step.number);
  report.set_total_steps(total_steps_);
  report.set_seconds_left(pace_ * (total_steps_ - step.number));

  const double throughput = metrics["perf/total_num_tokens"].get<double>() / seconds;
  AddFigure(report.mutable_figures(), "reward", metrics["critic/rewards/mean"]);
  AddFigure(report.mutable_figures(), "tokens/s", throughput);
  AddFigure(report.mutable_curves(), "reward", metrics["critic/rewards/mean"]);
  AddFigure(report.mutable_curves(), "KL", metrics["actor/kl_loss"]);
  AddFigure(report.mutable_curves(), "response length", metrics["response_length/mean"]);
  AddFigure(report.mutable_curves(), "tokens/s", throughput);
  report.mutable_timeline()->Add(step.timeline.begin(), step.timeline.end());
  if (step.number == total_steps_ || absl::Now() - sampled_at_ >= kSamplePeriod)
    RH_TRY(AddSamples(step, report));
  return report;
}

// The best and the worst response to each of the first prompts.
absl::Status Reporter::AddSamples(const Step& step, v1::StepReport& report) {
  sampled_at_ = absl::Now();
  const size_t group_size = step.samples.size() / step.prompts.size();
  std::vector<std::span<const int32_t>> prompts;
  for (size_t group = 0; group < std::min(step.prompts.size(), kSampledPrompts); ++group) {
    const std::span<const int32_t> tokens =
        step.prompts[step.samples[group * group_size].prompt].tokens;
    prompts.push_back(tokens.last(std::min(tokens.size(), kShownPromptTokens)));
  }
  RH_ASSIGN(const std::vector<std::string> texts, inputs_.Decode(prompts));

  for (size_t prompt = 0; prompt < texts.size(); ++prompt) {
    const auto [worst, best] = std::ranges::minmax_element(
        std::span(step.samples).subspan(prompt * group_size, group_size), {},
        [](const Sample& sample) { return sample.scored() ? sample.reward : -HUGE_VAL; });
    for (const auto sample : best == worst ? std::vector{best} : std::vector{best, worst}) {
      v1::StepReport::Sample& shown = *report.add_samples();
      shown.set_prompt(texts[prompt]);
      shown.set_response(Clipped(sample->text, kShownResponseBytes));
      if (sample->scored()) shown.set_reward(sample->reward);
    }
  }
  return absl::OkStatus();
}

}  // namespace rankherd
