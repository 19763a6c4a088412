// This file starts the actors of a job's model roles, in the placement that the job asks for.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "actors/frozen_model.h"
#include "actors/programs.h"
#include "actors/rollout.h"
#include "actors/trained_model.h"
#include "job/roles.h"
#include "rankherd/driver.h"
#include "rankherd/samples.h"

namespace rankherd {

// RoleActors is the running ranks of one role.
template <class Contract>
struct RoleActors {
  RoleSpec role;
  ModelConfig config;
  ActorGroup<Contract> ranks;
  bool on_gpu = false;
  // The checksum of the weights in the files of the role's model. Only the policy has one.
  std::string weights_checksum = {};
};
using TrainedActors = RoleActors<builtin::TrainedModel>;
using FrozenActors = RoleActors<builtin::FrozenModel>;

struct ModelActors {
  const TrainedActors& policy() const { return trained.front(); }

  // Both lists are in the order of ModelRoles().
  std::vector<TrainedActors> trained;
  std::vector<FrozenActors> frozen;
  std::optional<ActorGroup<builtin::Rollout>> rollout;
};

// Where the workers of each role find its model, by the role's name.
using RoleSources = std::map<std::string, wire::ModelSource>;

// Returns OUT_OF_RANGE if a token is outside the model's vocabulary. A worker would throw on such a
// token, and that would fail the job.
absl::Status CheckTokens(std::span<const int32_t> tokens, const ModelConfig& config);
// Checks a prompt's tokens as CheckTokens() does, and also checks that `images` cover exactly the
// prompt's image tokens and have the right number of bytes.
absl::Status CheckPrompt(std::span<const int32_t> tokens, std::span<const PromptImage> images,
                         const ModelConfig& config);

// The gang of each model role, by the role's name.
using RoleGangs = std::map<std::string, Gang>;

// Starts the workers of all model roles, and blocks until they accept calls.
absl::StatusOr<RoleGangs> SpawnGangs(Job& job, const v1::JobSpec& spec);

// Starts the model actors, and blocks until all have loaded and connected. The rollout may have no
// weights until the first weight sync. If the job was shrunk to fewer slots, each `dp` in `spec` is
// lowered to match. After a restart, the trained models must be restored before they are used.
absl::StatusOr<ModelActors> StartModelActors(Job& job, v1::JobSpec& spec, const RoleGangs& gangs,
                                             const RoleSources& sources,
                                             const RoleConfigs& configs);

// Starts a rollout that has no policy, and reads its weights from the files of `model`.
absl::StatusOr<ActorGroup<builtin::Rollout>> StartLoneRollout(Job& job, const v1::JobSpec& spec,
                                                              const Gang& gang,
                                                              wire::ModelSource model,
                                                              int64_t least_cache_tokens);

}  // namespace rankherd
