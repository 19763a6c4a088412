// This file reads the course of some metrics from a run's metrics.jsonl.
#pragma once

#include <vector>

#include "results/step_file.h"

namespace rankherd {

// Returns a list of [step, value] for each of `metrics`. A point is the mean over `stride` steps,
// and stands at the last of them that has the metric. A step without the metric adds no point. The
// stride is raised if a curve would have over 10,000 points.
ResultJson CurvesOf(const fs::path& run, const std::vector<std::string>& metrics, int stride);

}  // namespace rankherd
