// What a job must have in common with a checkpoint to go on from it.

#pragma once

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "models/model_config.h"
#include "training/data/inputs.h"

namespace rankherd {

// For Checkpoint::identity. Paths are no part of it, so files may move. Checkpoints store its names
// and its values, so neither may change.
using Identity = std::map<std::string, std::string>;

// Returns the part that follows from the config: all that decides what the weights compute.
Identity IdentityOf(const ModelConfig& config);

// It reads all of the weights and of the training data.
absl::StatusOr<Identity> IdentityOf(const v1::JobSpec& spec, const JobInputs& inputs);

}  // namespace rankherd
