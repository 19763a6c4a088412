// RewardRole decodes completions to text, and has the reward actor score them.
#pragma once

#include <optional>

#include "actors/programs.h"
#include "actors/reward.h"
#include "rankherd/training.h"
#include "training/step_state.h"

namespace rankherd {

using RewardActors = std::optional<ActorGroup<builtin::Reward>>;

// Starts the reward actor, or returns nullopt if the job has no `reward`. `copies` is the folder
// with the copies of the job's files.
absl::StatusOr<RewardActors> StartRewardActor(Job& job, const v1::JobSpec& spec,
                                              const std::string& copies);

absl::StatusOr<wire::RewardNeeds> NeedsOf(const RewardActors& actors);

class RewardRole final : public Rewards {
 public:
  RewardRole(RewardActors actors, const v1::JobSpec& spec, Dataset& data, StepState& step)
      : actors_(std::move(actors)),
        prompts_per_step_(spec.data().prompts_per_step()),
        data_(data),
        step_(step) {}

  Future<std::vector<rankherd::Score>> Score(std::span<const Prompt> prompts,
                                             std::span<const Completion> completions,
                                             const Scoring& scoring) override;
  FailureBudget NewBudget(int samples) override { return {.id = ++budgets_, .samples = samples}; }

 private:
  absl::StatusOr<Future<std::vector<rankherd::Score>>> Send(std::span<const Prompt> prompts,
                                                            std::span<const Completion> completions,
                                                            const Scoring& scoring);

  const RewardActors actors_;
  const int prompts_per_step_;
  Dataset& data_;
  StepState& step_;
  int64_t budgets_ = 0;
};

}  // namespace rankherd
