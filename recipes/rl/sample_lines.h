// This file writes a step's samples as the lines of samples.jsonl.
#pragma once

#include <vector>

#include "recipes/rl/step.h"

namespace rankherd {

std::vector<Metrics> SampleLines(const Step& step, const v1::JobSpec& job);

}  // namespace rankherd
