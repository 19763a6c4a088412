// The argument of --inject, checked against the job that it is for.
#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include "rankherd/wire/actor.pb.h"

namespace rankherd {

// KIND:ROLE/RANK@STEP. INVALID_ARGUMENT if it could never fire.
absl::StatusOr<wire::Drill> ParseDrill(std::string_view text, const v1::JobSpec& job);

}  // namespace rankherd
