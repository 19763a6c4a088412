// This file derives the sizes of each role's mesh that a job file leaves unset.
#pragma once

#include "absl/status/status.h"
#include "job/schema/job_schema.h"

namespace rankherd {

// Completes every role's `parallel` section, so that colocated roles have the same number of ranks.
// The checks that need the model's config are in layout_check.h.
absl::Status ResolveLayout(BoundJob& job);

// Unsets each `dp` that should be derived even though it has a value. This applies to the policy's
// default `dp` if the job gives `resources`, and to a colocated role's `dp` if the policy's layout
// is overridden. Call it before ResolveLayout().
void OpenLayout(BoundJob& job);

// Returns `resolved` with its derived layout sizes unset again, as in `written`. They are then
// derived anew if the job is loaded with another policy `dp`.
v1::JobSpec WithOpenLayout(v1::JobSpec resolved, const v1::JobSpec& written);

}  // namespace rankherd
