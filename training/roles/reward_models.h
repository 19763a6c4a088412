// RewardModels scores responses with the job's reward models, each of which reads them with its own
// tokenizer and chat template.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "training/data/inputs.h"
#include "training/roles/trained_role.h"

namespace rankherd {

class RewardModels {
 public:
  RewardModels(const RoleContext& context, const ModelActors& models, JobInputs& inputs);

  // Returns a future for each reward model. Its scores have only their weighted `total`, and one
  // figure under the role's name.
  absl::StatusOr<std::vector<Future<std::vector<Score>>>> Ask(
      std::span<const wire::ScoreRequest::PromptGroup> groups);

 private:
  Future<std::vector<Score>> AskOne(const FrozenActors& model, std::span<const Sequence> sequences);

  const RoleContext& context_;
  JobInputs& inputs_;
  std::vector<const FrozenActors*> models_;
};

}  // namespace rankherd
