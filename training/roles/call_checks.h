// Checks what an algorithm passes to the policy and the reference, before any rank sees it.

#pragma once

#include <span>

#include "absl/status/status.h"
#include "rankherd/models.h"
#include "training/roles/model_actors.h"

namespace rankherd {

absl::Status CheckRate(double lr);

// An infinity is allowed where it turns a clip or a cap off.
absl::Status CheckLoss(const Loss& loss);

absl::Status CheckSamples(std::span<const SampleView> samples, double temperature,
                          const ModelActors& models);

}  // namespace rankherd
