// Scores the policy on data.validation.
#pragma once

#include "driver/metrics.h"
#include "driver/sampler.h"

namespace rankherd {

// After every validation.every steps, and after the last.
bool ValidatesAfter(int step, const GrpoContext& context);

// The metrics for each data source, of the policy in `state`. None if `go_on` said no on the way.
absl::StatusOr<std::optional<Metrics>> Validate(const GrpoContext& context, Sampler& sampler,
                                                const stored::Checkpoint& state, GoOn go_on);

// For the terminal.
std::string DescribeValidation(int step, const Metrics& metrics);

}  // namespace rankherd
