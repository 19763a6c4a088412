#include "recipes/rl/learning_monitor.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "recipes/rl/rewards.h"

namespace rankherd {
namespace {

constexpr double kNearlyAll = 0.95;
// The largest mean absolute difference between the rollout's and the policy's token probabilities
// that causes no warning.
constexpr double kMaxProbabilityDrift = 0.01;

// A description of what is wrong with a step and of its likely cause, or nullopt if nothing is
// wrong.
using Symptom = std::optional<std::string>;

std::string CauseOfNoAdvantage(const Metrics& metrics, const v1::JobSpec& spec) {
  const double least = metrics["critic/score/min"];
  const double most = metrics["critic/score/max"];
  if (spec.grpo().samples_per_prompt() == 1 && spec.algorithm() != "ppo")
    return "A response is compared with its siblings, and grpo.samples_per_prompt is 1.";
  if (std::isnan(most)) return "The reward gives no scores.";
  if (least == most) {
    return absl::StrCat("Every response scores ", most,
                        ": the reward may not recognise the model's answers, or the task is too "
                        "hard or too easy. Read some with log.samples.");
  }
  return "The responses to a prompt all score alike: raise rollout.temperature, top_k or top_p, or "
         "check that the reward looks at the response.";
}

Symptom NoAdvantage(const Step& step, const Metrics& metrics, const v1::JobSpec& spec) {
  // A critic's errors give advantages even if all rewards are equal.
  if (spec.algorithm() == "ppo") {
    if (RewardsDiffer(RewardsOf(step.samples)) || step.samples.size() == 1) return std::nullopt;
    return "all rewards of a step have been equal, so they teach nothing. " +
           CauseOfNoAdvantage(metrics, spec);
  }
  if (std::ranges::any_of(step.samples, [](const Sample& s) { return s.advantage != 0; }))
    return std::nullopt;
  return "all advantages have been zero, so the rewards teach nothing. " +
         CauseOfNoAdvantage(metrics, spec);
}

Symptom CutOff(const Step& /*step*/, const Metrics& metrics, const v1::JobSpec& spec) {
  const v1::JobSpec::Rollout& rollout = spec.rollout();
  const bool is_meant = rollout.ignore_eos() || rollout.max_new_tokens() == 1;
  if (is_meant || metrics["response_length/clip_ratio"].get<double>() < kNearlyAll)
    return std::nullopt;
  return absl::StrCat("nearly all responses have been cut off at ", rollout.max_new_tokens(),
                      " tokens. Raise rollout.max_new_tokens, or check that the model's "
                      "end-of-sequence token is the one that its chat template ends a turn with.");
}

Symptom Drift(const Step& /*step*/, const Metrics& metrics, const v1::JobSpec& spec) {
  const double drift = metrics["training/rollout_probs_diff_mean"];
  if (std::isnan(drift) || drift <= kMaxProbabilityDrift) return std::nullopt;
  return absl::StrFormat(
      "the rollout's and the trainer's probabilities have been apart, now by %.3f on average. %s",
      drift,
      spec.rollout().max_staleness() > 0
          ? "One step changes the policy too much for stale samples: lower optimizer.lr, or set "
            "rollout.max_staleness to 0."
          : "Their rounding differs: set grpo.importance_cap to correct for it, or precision to "
            "fp32.");
}

}  // namespace

void ExplainLackOfUpdate(const Step& step, StepResult& result) {
  if (!std::ranges::all_of(step.updates, &Update::skipped)) return;
  const auto has_failed = [](const Sample& sample) { return !sample.score.failure.empty(); };
  const auto is_masked = [](const Sample& one) {
    return one.scored() && one.masked && !one.dropped;
  };
  if (!step.updates.empty()) {
    result.no_update = "its gradient was not finite";
  } else if (std::ranges::any_of(step.samples, is_masked)) {
    result.no_update = "every response was cut off, so grpo.mask_truncated left none in the loss";
  } else if (std::ranges::any_of(step.samples, &Sample::scored)) {
    result.no_update =
        "the responses to each prompt scored alike, so grpo.drop_equal_groups dropped every group";
  } else if (std::ranges::any_of(step.samples, has_failed)) {
    const bool has_episodes = step.samples.front().completion.episode != nullptr;
    result.no_update = absl::StrCat("no sample got a score, since ",
                                    has_episodes ? "the episodes or " : "", "the reward failed");
  } else {
    result.no_update = "no sample got a score; does the reward return one?";
    result.no_update_will_last = true;
  }
}

std::vector<std::string> LearningMonitor::Check(const Step& step, const Metrics& metrics) {
  std::vector<std::string> warnings;
  const auto failed = std::ranges::find_if(
      step.samples, [](const Sample& sample) { return !sample.score.failure.empty(); });
  if (failed != step.samples.end() && !std::exchange(told_of_failures_, true)) {
    const auto& episode = failed->completion.episode;
    const bool is_episode = episode != nullptr && !episode->failure.empty();
    warnings.push_back(absl::StrCat(
        failed->score.failure, "; ", is_episode ? "episode/failed" : "critic/rewards/failed",
        " counts such samples, and the log of ", is_episode ? "conversation/0" : "reward/0",
        " has their tracebacks"));
  }

  constexpr std::array kFinders = {NoAdvantage, CutOff, Drift};
  for (size_t i = 0; i < kFinders.size(); ++i) {
    if (streaks_[i] == kSteps) continue;
    const Symptom symptom = kFinders[i](step, metrics, spec_);
    streaks_[i] = symptom ? streaks_[i] + 1 : 0;
    if (symptom && streaks_[i] == kSteps)
      warnings.push_back(absl::StrCat("for ", kSteps, " steps, ", *symptom));
  }
  return warnings;
}

}  // namespace rankherd
