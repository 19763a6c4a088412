// This file checks the arguments that an algorithm passes to the policy and the reference, before
// any rank receives them.

#pragma once

#include <span>

#include "absl/status/status.h"
#include "rankherd/models.h"
#include "training/roles/model_actors.h"

namespace rankherd {

absl::Status CheckRate(double lr);

// Returns OUT_OF_RANGE if a setting of `loss` is invalid. Infinity is allowed for the clip ranges
// and the importance cap, where it turns them off.
absl::Status CheckLoss(const Loss& loss);

absl::Status CheckSamples(std::span<const SampleView> samples, double temperature,
                          const ModelActors& models);

}  // namespace rankherd
