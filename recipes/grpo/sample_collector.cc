#include "recipes/grpo/sample_collector.h"

#include <algorithm>

#include "recipes/grpo/advantage.h"
#include "recipes/grpo/length_penalty.h"

namespace rankherd {

absl::Status SampleCollector::Fill(Step& step) {
  const int wanted = spec_.data().prompts_per_step();
  if (in_flight_) {
    RH_TRY(training_.data().Skip(wanted));
  } else {
    RH_TRY(training_.EnterPhase("sync", "update_weights"));
    RH_TRY(Sync());
  }
  int missing = wanted;
  for (int round = 0; missing > 0 && round <= spec_.grpo().refill_rounds(); ++round) {
    RH_TRY(training_.EnterPhase("generate", "gen"));
    if (!in_flight_) {
      RH_ASSIGN(std::vector<Prompt> prompts, training_.data().Draw(missing));
      Launch(step.number, round, std::move(prompts));
    }
    RH_TRY(in_flight_->AwaitResponses());
    RH_TRY(training_.EnterPhase("score", "reward"));
    RH_ASSIGN(Batch batch, in_flight_->AwaitScores());
    in_flight_.reset();
    missing -= Admit(std::move(batch), step);
  }
  std::ranges::stable_partition(step.samples, [](const Sample& sample) { return !sample.dropped; });

  if (spec_.rollout().max_staleness() == 0 || step.number >= training_.total_steps())
    return absl::OkStatus();
  RH_TRY(training_.EnterPhase("sync", "update_weights"));
  RH_TRY(Sync());
  RH_ASSIGN(std::vector<Prompt> next, training_.data().Peek(wanted));
  Launch(step.number + 1, 0, std::move(next));
  return absl::OkStatus();
}

void SampleCollector::Launch(int step, int round, std::vector<Prompt> prompts) {
  Sampling sampling = training_.rollout().job_sampling();
  sampling.step = step;
  sampling.round = round;
  // The reward failure budget is sized for a full step. A budget sized for a small refill round
  // would tolerate no failure at all.
  const FailureBudget budget =
      training_.rewards().NewBudget(spec_.data().prompts_per_step() * sampling.samples_per_prompt);
  in_flight_ =
      std::make_unique<Collection>(training_, BatchRequest{std::move(prompts), sampling, budget});
}

int SampleCollector::Admit(Batch batch, Step& step) const {
  const size_t group_size = spec_.grpo().samples_per_prompt();
  int admitted = 0;
  for (size_t index = 0; index < batch.prompts.size(); ++index) {
    const std::span<Sample> group =
        std::span(batch.samples).subspan(index * group_size, group_size);
    // As in DAPO's dynamic sampling, the rewards are compared before the length penalty is added,
    // so differences in length alone do not keep a group.
    const bool dropped = spec_.grpo().drop_equal_groups() && !RewardsDiffer(RewardsOf(group));
    admitted += dropped ? 0 : 1;
    for (Sample& sample : group) {
      sample.completion.prompt = static_cast<int>(step.prompts.size());
      sample.dropped = dropped;
      sample.reward += LengthPenalty(sample.length(), spec_);
      step.samples.push_back(std::move(sample));
    }
    step.prompts.push_back(std::move(batch.prompts[index]));
  }
  return admitted;
}

absl::Status SampleCollector::Sync() {
  if (in_flight_) RH_TRY(in_flight_->AwaitResponses());
  return training_.rollout().Sync();
}

}  // namespace rankherd
