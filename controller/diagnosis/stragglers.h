// Ranks that advance, but that their gang keeps waiting for. That is shown, and is never an error.
#pragma once

#include <utility>
#include <vector>

#include "controller/core/state.h"

namespace rankherd {

// Charges the time since the last look to each rank that now works while most of its gang waits.
void ChargeStragglers(JobRecord& job, absl::Time since, absl::Time now);

// Those that have been charged far more than their peers in the last minute, with their seconds.
// None once the job has ended.
std::vector<std::pair<ProcessId, double>> FindStragglers(const JobRecord& job);

}  // namespace rankherd
