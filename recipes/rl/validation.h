// This file evaluates the policy on the prompts of data.validation.
#pragma once

#include "recipes/rl/sample_collector.h"

namespace rankherd {

// Generates and scores responses to all validation prompts, and returns the metrics of each data
// source. Also prints each source's mean reward.
absl::StatusOr<Metrics> Validate(Training& training, SampleCollector& collector,
                                 GroupPipeline& pipeline, int step);

}  // namespace rankherd
