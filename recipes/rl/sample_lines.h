// This file writes samples as the lines of samples.jsonl and validation.jsonl.
#pragma once

#include <vector>

#include "recipes/rl/step.h"

namespace rankherd {

// Returns a line for each of the step's samples, with its tokens.
absl::StatusOr<std::vector<Metrics>> SampleLines(const Step& step, Training& training);

// Returns up to log.few_samples lines without tokens. They are for the best and the worst response
// to each of the step's first prompts.
absl::StatusOr<std::vector<Metrics>> FewSampleLines(const Step& step, Training& training);

// Returns a line for each validation response in `batch`. It has the tokens if log.samples is on.
absl::StatusOr<std::vector<Metrics>> ValidationLines(const Step& batch, Training& training);

}  // namespace rankherd
