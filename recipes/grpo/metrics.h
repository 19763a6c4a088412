// A finished step as the lines of metrics.jsonl and samples.jsonl.
#pragma once

#include <cstdint>
#include <vector>

#include "recipes/grpo/step.h"

namespace rankherd {

// With verl's names.
Metrics StepMetrics(const Step& step, const v1::JobSpec& job);

// Of each sample's prompt and response.
int64_t CountTokens(const Step& step);

std::vector<Metrics> SampleLines(const Step& step);

}  // namespace rankherd
