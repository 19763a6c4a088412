// This file checks that a job's meshes suit its model and nodes, and suggests meshes that do.
#pragma once

#include "absl/status/status.h"
#include "job/roles.h"

namespace rankherd {

// Returns whether `tp` can split the model's attention heads. It must divide the query heads, and
// either divide the KV heads or be a multiple of them, in which case they are replicated (GQA).
bool SuitsModel(int tp, const ModelConfig& config);

// Returns INVALID_ARGUMENT if a role's mesh does not suit its model or the nodes. For a bad `tp`,
// the message lists the overrides that give the nearest valid layouts.
absl::Status CheckLayouts(const v1::JobSpec& job, const RoleConfigs& configs);

}  // namespace rankherd
