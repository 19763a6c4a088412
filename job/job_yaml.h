// Writes a JobSpec as a job file.
#pragma once

#include <string>

#include "rankherd/v1/job.pb.h"

namespace rankherd {

// Has every key. Loading it gives the same spec.
std::string ToYaml(const v1::JobSpec& spec);

}  // namespace rankherd
