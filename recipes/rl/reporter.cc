#include "recipes/rl/reporter.h"

#include <algorithm>
#include <array>
#include <span>

#include "absl/time/clock.h"

namespace rankherd {
namespace {

// These are the titles and the metrics of the terminal's line for a step.
constexpr auto kStepLine = std::to_array<std::pair<std::string_view, std::string_view>>(
    {{"reward", "critic/rewards/mean"},
     {"length", "response_length/mean"},
     {"cut", "response_length/clip_ratio"},
     {"entropy", "actor/entropy"},
     {"KL", "actor/kl_loss"},
     {"grad", "actor/grad_norm"}});
constexpr size_t kSampledPrompts = 3;
// Only the end of a long prompt is shown. The end holds the question, while the start is usually
// the same in all prompts.
constexpr size_t kShownPromptTokens = 400;
// Sample responses are reported at most once in this period, because nobody can read them faster.
constexpr absl::Duration kSamplePeriod = absl::Seconds(2);

std::span<const int32_t> ShownEnd(std::span<const int32_t> tokens) {
  return tokens.last(std::min(tokens.size(), kShownPromptTokens));
}

// Adds each stretch of the episode's tokens to `shown`, as either sampled or read. A sequence after
// the first begins with the end of its rewritten history.
absl::Status AddParts(const Episode& episode, Dataset& data, v1::StepReport::Sample& shown) {
  std::vector<std::span<const int32_t>> stretches;
  const auto add = [&](std::span<const int32_t> tokens, bool sampled) {
    stretches.push_back(sampled ? tokens : ShownEnd(tokens));
    shown.add_parts()->set_sampled(sampled);
  };
  for (const Sequence& sequence : episode.sequences) {
    if (!stretches.empty()) add(sequence.prefix->tokens, false);
    for (size_t first = 0, end = 0; first < sequence.tokens.size(); first = end) {
      while (end < sequence.tokens.size() && sequence.mask[end] == sequence.mask[first]) ++end;
      add(std::span(sequence.tokens).subspan(first, end - first), sequence.mask[first]);
    }
  }
  RH_ASSIGN(const std::vector<std::string> texts, data.Decode(stretches));
  for (int i = 0; i < shown.parts_size(); ++i) shown.mutable_parts(i)->set_text(texts[i]);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<v1::StepReport> Reporter::Report(const Step& step, const Metrics& metrics) {
  v1::StepReport report;
  std::vector<std::pair<std::string, std::string>> curves = {
      {"reward", "critic/rewards/mean"},
      {"KL", "actor/kl_loss"},
      {"response length", "response_length/mean"}};
  if (training_.spec().has_episode()) curves.emplace_back("turns", "episode/turns/mean");
  std::ranges::copy(step.more_curves, std::back_inserter(curves));
  for (const auto& [name, metric] : curves) {
    if (name == "KL" && training_.reference() == nullptr) continue;
    v1::StepReport::Figure& curve = *report.add_curves();
    curve.set_name(name);
    curve.set_value(metrics[metric]);
  }
  for (const auto& [name, metric] : kStepLine) {
    if (name == "KL" && training_.reference() == nullptr) continue;
    v1::StepReport::Figure& figure = *report.add_figures();
    figure.set_name(name);
    figure.set_value(metrics[metric]);
  }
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
    const Sample& first = step.samples[group * group_size];
    const auto& episode = first.completion.episode;
    prompts.push_back(ShownEnd(episode != nullptr && !episode->sequences.empty()
                                   ? episode->sequences.front().prefix->tokens
                                   : step.PromptOf(first).tokens));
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
      if (const auto& episode = sample->completion.episode)
        RH_TRY(AddParts(*episode, training_.data(), shown));
    }
  }
  return absl::OkStatus();
}

}  // namespace rankherd
