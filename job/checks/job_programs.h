// This file handles the job keys that name a custom driver and custom workers.
#pragma once

#include <map>
#include <string>

#include "job/schema/job_schema.h"

namespace rankherd {

// Checks that the keys for a custom driver and workers are consistent with each other, and with the
// keys that need a model.
absl::Status CheckCustomKeys(const BoundJob& job);

// Returns the paths of the job's custom driver and worker programs, by dotted job key.
std::map<std::string, std::string> ProgramsOf(const v1::JobSpec& job);

}  // namespace rankherd
