// All that one GRPO step produces, filled in phase by phase.
#pragma once

#include <algorithm>
#include <cmath>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "driver/inputs.h"
#include "rankherd/v1/progress.pb.h"
#include "rankherd/wire/actors.pb.h"

namespace rankherd {

struct Sample {
  // An unscored sample takes no part in the baseline or the loss.
  bool scored() const { return std::isfinite(reward); }

  // An index into the prompts of its batch or step.
  int prompt = 0;
  // Among that prompt's samples.
  int number = 0;
  // Of the weights that drew it.
  int64_t weight_version = 0;
  wire::Completion completion = {};
  std::string text = {};
  wire::Score score = {};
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

struct Update {
  // Summed over ranks.
  double pg_loss = 0;
  double kl_loss = 0;
  double clip_fraction = 0;
  double ppo_kl = 0;
  double entropy = 0;
  wire::UpdateReply result;
};

struct Step {
  std::span<Sample> trained() {
    return {samples.begin(), std::ranges::find_if(samples, &Sample::dropped)};
  }
  void NoteMemory(const std::string& name, int64_t bytes) {
    memory_bytes[name] = std::max(memory_bytes[name], bytes);
  }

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
  // By verl's names for the phases, and "step" for the whole.
  std::map<std::string, absl::Duration> timings = {};
  std::vector<v1::StepReport::Span> timeline = {};
  // By phase, and "held" for what a policy rank keeps between phases. The most of any rank.
  std::map<std::string, int64_t> memory_bytes = {};
};

}  // namespace rankherd
