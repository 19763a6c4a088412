// Scores the policy on data.validation.
#pragma once

#include "driver/sampler.h"

namespace rankherd {

// Returns the metrics for each data source, and tells the terminal of the main ones.
absl::StatusOr<Metrics> Validate(Training& training, Sampler& sampler, int step);

}  // namespace rankherd
