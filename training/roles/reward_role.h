// RewardRole decodes completions to text, and has the reward actors and reward models score them.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include "actors/programs.h"
#include "actors/reward.h"
#include "common/redactor.h"
#include "job/job_secrets.h"
#include "rankherd/training.h"
#include "training/roles/failure_counts.h"
#include "training/roles/reward_models.h"
#include "training/step_state.h"

namespace rankherd {

using RewardActors = std::optional<ActorGroup<builtin::Reward>>;

// Starts the reward actors, or returns nullopt if the job has no `reward`. `copies` is the folder
// with the copies of the job's files.
absl::StatusOr<RewardActors> StartRewardActors(Job& job, const v1::JobSpec& spec,
                                               const std::string& copies);

absl::StatusOr<wire::RewardNeeds> NeedsOf(const RewardActors& actors);

class RewardRole final : public Rewards {
 public:
  RewardRole(const RoleContext& context, RewardActors actors, RewardModels models, Dataset& data)
      : actors_(std::move(actors)),
        models_(std::move(models)),
        prompts_per_step_(context.spec.data().prompts_per_step()),
        failure_score_(context.spec.episode().has_failure_score()
                           ? context.spec.episode().failure_score()
                           : NAN),
        tolerance_(context.spec),
        data_(data),
        step_(context.step),
        kept_(context.kept),
        redactor_(std::make_shared<Redactor>(SecretsOfThisProcess(context.spec))),
        loads_(std::make_shared<Loads>(actors_ ? actors_->size() : 0)) {}

  Future<std::vector<rankherd::Score>> Score(std::span<const Prompt> prompts,
                                             std::span<const Completion> completions,
                                             const Scoring& scoring) override;
  FailureBudget NewBudget(int samples) override { return FailureBudget(samples); }

  // Gives every actor the step's drills, unless they have had them. Score() does this, and so must
  // the end of a step that has scored nothing.
  absl::Status SendDrills();

 private:
  // The number of responses that each reward actor has yet to score.
  using Loads = std::vector<std::atomic<int64_t>>;

  absl::StatusOr<Future<std::vector<rankherd::Score>>> Send(std::span<const Prompt> prompts,
                                                            std::span<const Completion> completions,
                                                            const Scoring& scoring);
  // Returns what the built-in rewards read of each completion.
  absl::StatusOr<std::vector<std::string>> TextsOf(std::span<const Completion> completions);
  // Sends one request to the reward actor that has the least work.
  Future<wire::ScoreReply> SendToOne(const ActorGroup<builtin::Reward>& actors,
                                     const wire::ScoreRequest& request,
                                     const FailureBudget& budget);

  const RewardActors actors_;
  RewardModels models_;
  const int prompts_per_step_;
  // The score of an episode that has failed.
  const double failure_score_;
  const RewardTolerance tolerance_;
  Dataset& data_;
  StepState& step_;
  KeptSamples* const kept_;
  // These two are shared with futures, which may outlive this object.
  const std::shared_ptr<const Redactor> redactor_;
  const std::shared_ptr<Loads> loads_;
  int64_t calls_ = 0;
};

}  // namespace rankherd
