// This file warns about settings that are valid but probably do not do what the user expects.

#pragma once

#include <string>
#include <vector>

#include "job/schema/job_schema.h"

namespace rankherd {

// Returns the warnings for a job whose layout and defaults are resolved. Each warning says where
// its key was written.
std::vector<std::string> WarningsAbout(const BoundJob& job);

}  // namespace rankherd
