// Finds the settings with which a job can run, though not as its user may expect.

#pragma once

#include <string>
#include <vector>

#include "job/schema/job_schema.h"

namespace rankherd {

// `job` has been resolved. Each warning names the place where its key was written.
std::vector<std::string> WarningsAbout(const BoundJob& job);

}  // namespace rankherd
