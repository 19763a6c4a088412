// This file checks the arguments that an algorithm passes to a model, before any rank receives
// them.

#pragma once

#include <span>

#include "absl/status/status.h"
#include "rankherd/models.h"
#include "training/roles/model_actors.h"

namespace rankherd {

absl::Status CheckRate(double lr);
absl::Status CheckScale(double scale);

// Returns OUT_OF_RANGE if a setting of `loss` is invalid. Infinity is allowed for the clip ranges
// and the importance cap, where it turns them off. Only the workers know the objectives' names.
absl::Status CheckLoss(const Loss& loss);

absl::Status CheckSequences(std::span<const Sequence> sequences, double temperature,
                            const ModelConfig& config);

// Checks that the sequences have the weights, advantages and log-probs that `loss` needs.
absl::Status CheckLossInputs(std::span<const Sequence> sequences, const Loss& loss);
// Checks that the sequences have the weights and returns that a value loss needs.
absl::Status CheckValueLossInputs(std::span<const Sequence> sequences, double value_clip);

}  // namespace rankherd
