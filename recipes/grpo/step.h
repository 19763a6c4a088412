// All that one GRPO step produces, filled in phase by phase.
#pragma once

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

#include "rankherd/training.h"

namespace rankherd {

struct Sample {
  // An unscored sample takes no part in the baseline or the loss.
  bool scored() const { return std::isfinite(reward); }
  int length() const { return static_cast<int>(completion.tokens.size()); }

  // Its `prompt` is an index into the prompts of its batch or step.
  Completion completion = {};
  Score score = {};
  // The score's total, with any penalty for its length.
  double reward = 0;
  double advantage = 0;
  // Its group has equal scores, and is not trained on.
  bool dropped = false;
  // Empty without a reference.
  std::vector<float> ref_logprobs = {};
  // The trainer's, from before the step's first update.
  std::vector<float> old_logprobs = {};
};

inline std::vector<double> RewardsOf(std::span<const Sample> samples) {
  std::vector<double> rewards(samples.size());
  std::ranges::transform(samples, rewards.begin(), &Sample::reward);
  return rewards;
}

struct Update : BackwardResult, UpdateResult {};

struct Step {
  std::span<Sample> trained() {
    return {samples.begin(), std::ranges::find_if(samples, &Sample::dropped)};
  }
  const Prompt& PromptOf(const Sample& sample) const { return prompts[sample.completion.prompt]; }

  // From 1.
  int number = 0;
  // The policy's, before the step.
  int64_t weight_version = 0;
  double lr = 0;
  std::vector<Prompt> prompts = {};
  // A prompt's samples are consecutive, and the dropped ones come last.
  std::vector<Sample> samples = {};
  // One for each mini-batch of each epoch.
  std::vector<Update> updates = {};
};

}  // namespace rankherd
