// This file writes a job's errors to the error file in its run folder.

#pragma once

#include "absl/status/status.h"
#include "controller/core/core.h"

namespace rankherd {

// Appends the error to the file as a line of JSON. It is idempotent: an error that is already in
// the file gets no second line. The call blocks for as long as the storage does.
absl::Status AppendErrorOnce(const Commands::AppendError& append);

}  // namespace rankherd
