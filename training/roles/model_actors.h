// Starts the policy, reference and rollout actors, in the placement that a job asks for.
#pragma once

#include <optional>
#include <span>

#include "absl/status/statusor.h"
#include "actors/policy.h"
#include "actors/programs.h"
#include "actors/reference.h"
#include "actors/rollout.h"
#include "models/model_config.h"
#include "rankherd/driver.h"
#include "rankherd/samples.h"

namespace rankherd {

struct ModelActors {
  ActorGroup<builtin::Policy> policy;
  std::optional<ActorGroup<builtin::Reference>> reference;
  ActorGroup<builtin::Rollout> rollout;
  ModelConfig config = {};
};

// A worker would throw at a token that its model lacks, and so fail the job.
absl::Status CheckTokens(std::span<const int32_t> tokens, const ModelActors& models);
// The same, and whether `images` take the place of exactly its image tokens.
absl::Status CheckPrompt(std::span<const int32_t> tokens, std::span<const PromptImage> images,
                         const ModelActors& models);

// Returns once all have loaded and connected. The rollout may have no weights until the first sync.
// Where the job has shrunk, so does each `dp` of `spec`.
absl::StatusOr<ModelActors> StartModelActors(Job& job, v1::JobSpec& spec, wire::ModelSource model);

}  // namespace rankherd
