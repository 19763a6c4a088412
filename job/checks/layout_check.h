// This file checks that a job's meshes suit its model and nodes, and suggests meshes that do.
#pragma once

#include "absl/status/status.h"
#include "job/roles.h"

namespace rankherd {

// Returns whether `tp` ranks can split the heads of all of the model's layers.
bool SuitsModel(int tp, const ModelConfig& config);

// Returns INVALID_ARGUMENT if a role's mesh does not suit its model or the nodes. For a bad `tp`,
// the message lists the overrides that give the nearest valid layouts.
absl::Status CheckLayouts(const v1::JobSpec& job, const RoleConfigs& configs);

}  // namespace rankherd
