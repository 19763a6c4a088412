// This file moves files that a job would overwrite to a new folder named `earlier` in the run
// folder.

#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "common/file.h"
#include "rankherd/stored/checkpoint.pb.h"

namespace rankherd {

// Each function below returns a sentence for the user that says what it moved and where. It returns
// an empty string if it moved nothing.

// Moves the user's files whose names a run also uses. Call this before a folder's first run.
absl::StatusOr<std::string> SetAsideConflictingFiles(const fs::path& run);

// Saves a copy of the lines after `step` in metrics.jsonl. Call this when a driver that runs its
// own loop of steps resumes after `step`.
absl::StatusOr<std::string> SetAsideLaterLines(const fs::path& run, int step);

// Moves the results of all steps after `state`, for a job that resumes from `state`. `chosen` is
// true if the user picked that checkpoint with --resume-from, in which case later ones may exist.
absl::StatusOr<std::string> SetAsideLaterResults(const fs::path& run,
                                                 const stored::Checkpoint& state, bool chosen);

}  // namespace rankherd
