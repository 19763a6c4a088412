// Fills in the sizes of each role's mesh that a job file leaves open.
#pragma once

#include "absl/status/status.h"
#include "job/schema/job_schema.h"

namespace rankherd {

// Afterwards every role has a whole `parallel`, and colocated roles have the same count of ranks.
// What also depends on the model is checked by layout_check.h.
absl::Status ResolveLayout(BoundJob& job);

// Comes before that, and unsets each `dp` that is to be derived although it has a value.
void OpenLayout(BoundJob& job);

}  // namespace rankherd
