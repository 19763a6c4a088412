// The rewards: from completions to their texts, and from those to scores.
#pragma once

#include <optional>

#include "actors/programs.h"
#include "actors/reward.h"
#include "rankherd/training.h"
#include "training/step_state.h"

namespace rankherd {

using RewardActors = std::optional<ActorGroup<builtin::Reward>>;

// None for a job without `reward`. `copies` is the folder of the job's pinned files.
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
