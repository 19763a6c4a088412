// This file detects stragglers, which are ranks that make progress but keep their gang waiting. A
// straggler is shown in the job's status, and is never an error.
#pragma once

#include <utility>
#include <vector>

#include "controller/core/state.h"

namespace rankherd {

// Adds the time from `since` to `now` to the `held_up` total of each rank that is still working
// while at least half of its gang is not.
void ChargeStragglers(JobRecord& job, absl::Time since, absl::Time now);

// Returns the ranks that kept their gang waiting far longer than their peers did in the last
// minute, each with that time in seconds. The result is empty for a job that has ended.
std::vector<std::pair<ProcessId, double>> FindStragglers(const JobRecord& job);

}  // namespace rankherd
