// This file writes a JobSpec as a YAML job file.
#pragma once

#include <string>

#include "rankherd/v1/job.pb.h"

namespace rankherd {

// Returns a job file that lists every key. Loading that file gives the same spec.
std::string ToYaml(const v1::JobSpec& spec);

}  // namespace rankherd
