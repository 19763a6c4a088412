// This file defines the data that one step of RL produces, which is filled in phase by phase.
#pragma once

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

#include "rankherd/training.h"

namespace rankherd {

struct Sample {
  // Returns whether the sample has a reward. An unscored sample is left out of the baseline and the
  // loss.
  bool scored() const { return std::isfinite(reward); }
  bool has_loss() const { return scored() && !masked && length() > 0; }
  bool is_truncated() const { return completion.finish() == Completion::Finish::kLength; }
  // Returns the number of tokens that the policy sampled. Each list below has that many entries.
  int length() const { return static_cast<int>(completion.tokens.size()); }
  // Returns the number of tokens that count against rollout.max_new_tokens.
  int spent_tokens() const { return completion.episode ? completion.episode->length : length(); }

  // `completion.prompt` is an index into the prompts of the Step that holds this sample.
  Completion completion = {};
  Score score = {};
  // The score's total plus any length penalty.
  double reward = 0;
  // If the tokens have advantages of their own, this is their mean.
  double advantage = 0;
  // This is true if the sample is not trained on because all scores in its group are equal.
  bool dropped = false;
  // This is true if grpo.mask_truncated leaves the sample out of the loss. It is in the baseline.
  bool masked = false;
  // The reference model's log-probs. This is empty if the job has no reference model.
  std::vector<float> ref_logprobs = {};
  // The policy's log-probs from before the step's first update.
  std::vector<float> old_logprobs = {};
  // These three are set only if the algorithm has a critic. The values are from before the step's
  // first update.
  std::vector<float> values = {};
  std::vector<float> returns = {};
  std::vector<float> token_advantages = {};
};

inline std::vector<double> RewardsOf(std::span<const Sample> samples) {
  std::vector<double> rewards(samples.size());
  std::ranges::transform(samples, rewards.begin(), &Sample::reward);
  return rewards;
}

inline bool HasTokens(std::span<const Sample> samples) {
  return std::ranges::any_of(samples, [](const Sample& sample) { return sample.length() > 0; });
}

struct Update : BackwardResult, UpdateResult {};

struct Step {
  std::span<Sample> trained() {
    return {samples.begin(), std::ranges::find_if(samples, &Sample::dropped)};
  }
  const Prompt& PromptOf(const Sample& sample) const { return prompts[sample.completion.prompt]; }

  // The step's number, counting from 1.
  int number = 0;
  // The version of the policy's weights at the start of the step.
  int64_t weight_version = 0;
  double lr = 0;
  std::vector<Prompt> prompts = {};
  // The samples of each prompt are consecutive, and dropped samples come last.
  std::vector<Sample> samples = {};
  // The results of the step's optimizer updates, one for each mini-batch of each update epoch.
  std::vector<Update> updates = {};
  // The algorithm's own metrics, and the title and the metric's name of each curve that the
  // dashboard should draw from them.
  Metrics more_metrics = Metrics::object();
  std::vector<std::pair<std::string, std::string>> more_curves = {};
};

}  // namespace rankherd
