// Writes a job's errors to its run folder.

#pragma once

#include "absl/status/status.h"
#include "controller/core/core.h"

namespace rankherd {

// It may be repeated, and adds no second line for an error. It blocks for as long as the storage
// does.
absl::Status AppendErrorOnce(const Commands::AppendError& append);

}  // namespace rankherd
