// A finished step as the lines of metrics.jsonl and samples.jsonl.
#pragma once

#include <string>

#include "driver/step.h"
#include "nlohmann/json.hpp"

namespace rankherd {

// With verl's names. A figure that is not finite is written as null.
nlohmann::ordered_json StepMetrics(const Step& step, const v1::JobSpec& job);

std::string SampleLines(const Step& step);

}  // namespace rankherd
