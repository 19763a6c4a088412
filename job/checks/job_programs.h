// The keys with which a job runs programs of the user's own.
#pragma once

#include <map>
#include <string>

#include "job/schema/job_schema.h"

namespace rankherd {

// Checks how they go with each other, and with the keys of a model.
absl::Status CheckCustomKeys(const BoundJob& job);

// By key, the paths of the driver and the workers that the job names.
std::map<std::string, std::string> ProgramsOf(const v1::JobSpec& job);

}  // namespace rankherd
