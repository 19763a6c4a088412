// This file turns a finished step into its line of metrics.jsonl.
#pragma once

#include <cstdint>

#include "recipes/rl/series.h"
#include "recipes/rl/step.h"

namespace rankherd {

// Adds NAME/mean, NAME/max and NAME/min.
void AddSummary(Metrics& metrics, const std::string& name, const Series& series);

// Returns the step's metrics, under the names that verl uses.
Metrics StepMetrics(const Step& step, const v1::JobSpec& job);

// Returns the total number of prompt and response tokens over all of the step's samples.
int64_t CountTokens(const Step& step);

}  // namespace rankherd
