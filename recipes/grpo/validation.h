// Scores the policy on data.validation.
#pragma once

#include "recipes/grpo/sample_collector.h"

namespace rankherd {

// Returns the metrics for each data source, and tells the terminal of the main ones.
absl::StatusOr<Metrics> Validate(Training& training, SampleCollector& collector, int step);

}  // namespace rankherd
