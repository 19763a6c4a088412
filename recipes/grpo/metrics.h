// This file turns a finished GRPO step into its lines of metrics.jsonl and samples.jsonl.
#pragma once

#include <cstdint>
#include <vector>

#include "recipes/grpo/step.h"

namespace rankherd {

// Returns the step's metrics, under the names that verl uses.
Metrics StepMetrics(const Step& step, const v1::JobSpec& job);

// Returns the total number of prompt and response tokens over all of the step's samples.
int64_t CountTokens(const Step& step);

std::vector<Metrics> SampleLines(const Step& step, const v1::JobSpec& job);

}  // namespace rankherd
