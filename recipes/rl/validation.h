// This file evaluates the policy on the prompts of data.validation.
#pragma once

#include "recipes/rl/sample_collector.h"

namespace rankherd {

// Generates and scores responses to all validation prompts, and returns the metrics of each data
// source. It also logs the responses, and prints a summary.
absl::StatusOr<Metrics> Validate(Training& training, SampleCollector& collector,
                                 GroupPipeline& pipeline, int step);

}  // namespace rankherd
