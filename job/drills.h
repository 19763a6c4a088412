// This file parses the argument of --inject, a fault-injection drill, and checks it against the
// job.
#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include "rankherd/v1/job.pb.h"
#include "rankherd/wire/actor.pb.h"

namespace rankherd {

// Parses KIND:ROLE/RANK@STEP. Returns INVALID_ARGUMENT if the text is malformed, or if the fault
// could never be triggered in this job.
absl::StatusOr<wire::Drill> ParseDrill(std::string_view text, const v1::JobSpec& job);

}  // namespace rankherd
