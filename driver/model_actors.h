// Starts the policy, reference and rollout actors, in the placement that a job asks for.
#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "client/builtin_actors.h"
#include "rankherd/driver.h"

namespace rankherd {

struct ModelActors {
  ActorGroup<Policy> policy;
  std::optional<ActorGroup<Reference>> reference;
  ActorGroup<Rollout> rollout;
};

// Returns once all have loaded and connected. The rollout may have no weights until the first sync.
// Where the job has shrunk, so does each `dp` of `spec`.
absl::StatusOr<ModelActors> StartModelActors(Job& job, v1::JobSpec& spec, wire::ModelSource model);

}  // namespace rankherd
