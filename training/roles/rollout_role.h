// RolloutRole is the driver's side of the rollout. It syncs the policy's weights to the rollout,
// and divides the sequences to generate among the rollout's ranks.
#pragma once

#include <optional>
#include <vector>

#include "rankherd/models.h"
#include "training/roles/model_actors.h"
#include "training/step_state.h"

namespace rankherd {

class RolloutRole final : public Rollout {
 public:
  RolloutRole(const ModelActors& actors, const Policy& policy, const v1::JobSpec& spec,
              StepState& step, std::vector<int32_t> stop_tokens)
      : actors_(actors),
        policy_(policy),
        spec_(spec),
        step_(step),
        stops_(std::move(stop_tokens)) {}

  absl::Status Sync() override;
  Generation Generate(std::span<const Prompt> prompts, const Sampling& sampling) override;
  Sampling job_sampling() const override;

 private:
  absl::Status Check(std::span<const Prompt> prompts, const Sampling& sampling) const;
  wire::GenerateRequest RequestFor(std::span<const Prompt> prompts, const Sampling& sampling) const;

  const ModelActors& actors_;
  const Policy& policy_;
  const v1::JobSpec& spec_;
  StepState& step_;
  const std::vector<int32_t> stops_;
  // The version of the weights that the rollout holds, or -1 before the first sync.
  int64_t version_ = -1;
  std::optional<Future<std::vector<wire::GenerateReply>>> last_generation_;
};

}  // namespace rankherd
