// Whether a job's meshes suit its model and its nodes, and which would.
#pragma once

#include "absl/status/status.h"
#include "models/model_config.h"
#include "sharding/mesh.h"

namespace rankherd {

// `tp` divides the query heads, and divides the KV heads or is a multiple of them.
bool SuitsModel(int tp, const ModelConfig& config);

// INVALID_ARGUMENT. For a `tp`, with the overrides that give the nearest layouts that work.
absl::Status CheckLayouts(const v1::JobSpec& job, const ModelConfig& config);

}  // namespace rankherd
