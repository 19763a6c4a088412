// RolloutRole is the driver's side of the rollout. It syncs the policy's weights to the rollout,
// and checks and seeds the requests that it passes to the generation service.
#pragma once

#include <vector>

#include "rankherd/models.h"
#include "training/conversations/episode_role.h"
#include "training/data/inputs.h"
#include "training/roles/generation_service.h"
#include "training/roles/trained_role.h"

namespace rankherd {

// Returns the settings that the job's keys describe.
Sampling SamplingOf(const v1::JobSpec& spec);
wire::Sampling SettingsOf(const Sampling& sampling, const std::vector<int32_t>& stop_tokens);

class RolloutRole final : public Rollout {
 public:
  // `episodes` is null unless the job has `episode`.
  RolloutRole(const RoleContext& context, const ModelActors& actors, GenerationService& service,
              const Policy& policy, JobInputs& inputs, EpisodeRole* episodes)
      : context_(context),
        actors_(actors),
        service_(service),
        policy_(policy),
        spec_(context.spec),
        step_(context.step),
        inputs_(inputs),
        episodes_(episodes) {}

  absl::Status Sync() override;
  absl::Status SyncInFlight() override;
  Generation Generate(std::span<const Prompt> prompts, const Sampling& sampling) override;
  Future<std::vector<Completion>> Submit(const Prompt& prompt, const Sampling& sampling) override;
  Generation RunEpisodes(std::span<const Prompt> prompts, const Sampling& sampling,
                         const std::optional<FailureBudget>& budget) override;
  Sampling job_sampling() const override { return SamplingOf(spec_); }

  // Records the rollout's peak memory in the step, which is about to end.
  void EndStep();

 private:
  absl::Status SendWeights();
  absl::Status SendTokenTexts();
  absl::Status Check(std::span<const Prompt> prompts, const Sampling& sampling) const;
  absl::StatusOr<GenerationService::Batch> BatchFor(std::span<const Prompt> prompts,
                                                    const Sampling& sampling);
  // Recalls what an earlier driver kept of the batch, and submits the rest.
  std::vector<Future<std::vector<Completion>>> Launch(GenerationService::Batch batch,
                                                      std::span<const Prompt> prompts);
  void Recall(const std::vector<std::string>& keys, GenerationService::Batch& batch);
  // Has the batch continue the samples that an earlier driver had begun, and keep its own progress.
  void KeepProgress(const std::vector<std::string>& keys, GenerationService::Batch& batch);

  const RoleContext& context_;
  const ModelActors& actors_;
  GenerationService& service_;
  const Policy& policy_;
  const v1::JobSpec& spec_;
  StepState& step_;
  JobInputs& inputs_;
  EpisodeRole* const episodes_;
  // The version of the weights that the rollout holds, or -1 before the first sync.
  int64_t version_ = -1;
  bool has_token_texts_ = false;
};

}  // namespace rankherd
