// This file starts the policy, reference and rollout actors in the placement that the job asks for.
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
#include "rankherd/v1/job.pb.h"

namespace rankherd {

struct ModelActors {
  ActorGroup<builtin::Policy> policy;
  std::optional<ActorGroup<builtin::Reference>> reference;
  std::optional<ActorGroup<builtin::Rollout>> rollout;
  bool on_gpu = false;
  ModelConfig config = {};
  // The checksum of the weights in the model's files.
  std::string weights_checksum = {};
};

// Returns OUT_OF_RANGE if a token is outside the model's vocabulary. A worker would throw on such a
// token, and that would fail the job.
absl::Status CheckTokens(std::span<const int32_t> tokens, const ModelActors& models);
// Checks a prompt's tokens as CheckTokens() does, and also checks that `images` cover exactly the
// prompt's image tokens and have the right number of bytes.
absl::Status CheckPrompt(std::span<const int32_t> tokens, std::span<const PromptImage> images,
                         const ModelActors& models);

// Starts the model actors, and blocks until all have loaded and connected. The rollout may have no
// weights until the first weight sync. If the job was shrunk to fewer slots, each `dp` in `spec` is
// lowered to match.
absl::StatusOr<ModelActors> StartModelActors(Job& job, v1::JobSpec& spec, wire::ModelSource model);

}  // namespace rankherd
