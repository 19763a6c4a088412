// A finished step as the lines of metrics.jsonl and samples.jsonl.
#pragma once

#include <string>

#include "driver/step.h"
#include "nlohmann/json.hpp"

namespace rankherd {

// Figures by name. One that is not finite is written as null.
using Metrics = nlohmann::ordered_json;

// With verl's names.
Metrics StepMetrics(const Step& step, const v1::JobSpec& job);

std::string SampleLines(const Step& step);

}  // namespace rankherd
