// This file computes a job's identity: the properties of its model and data that must match a
// checkpoint's for the job to resume from that checkpoint.

#pragma once

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "models/model_config.h"
#include "training/data/inputs.h"

namespace rankherd {

// A map from each property's name to its value, which is stored as Checkpoint::identity. It
// contains no paths, so files may move. Existing checkpoints hold these strings, so neither the
// names nor the format of the values may change.
using Identity = std::map<std::string, std::string>;
inline constexpr const char* kWeightsChecksum = "the checksum of all of the model's weights";

// Returns the part of the identity that comes from the model's config, which covers the settings
// that decide what the weights compute.
Identity IdentityOf(const ModelConfig& config);

// Returns the part of the identity that comes from the weight files in `model`.
absl::StatusOr<Identity> IdentityOfWeights(const fs::path& model, const ModelConfig& config);

// Returns the union of the two parts above.
absl::StatusOr<Identity> IdentityOfModel(const fs::path& model, const ModelConfig& config);

// Returns `identity` without the properties of the data and of the algorithm.
Identity WithoutData(Identity identity);

// Returns the job's full identity. This is slow, because it checksums all of the weights and all of
// the training data.
absl::StatusOr<Identity> IdentityOf(const v1::JobSpec& spec, const JobInputs& inputs);

}  // namespace rankherd
