// Moves what a job would otherwise overwrite to a folder `earlier` within the run folder.

#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "common/file.h"
#include "rankherd/stored/checkpoint.pb.h"

namespace rankherd {

// Each returns a sentence that names what it has moved and where, or nothing if it has moved
// nothing.

// For a folder that is to hold its first run: the user's files that have a run's names.
absl::StatusOr<std::string> SetAsideNamesakes(const fs::path& run);

// For a driver that keeps its own steps, and resumes after that one: the lines of later steps.
absl::StatusOr<std::string> SetAsideLaterLines(const fs::path& run, int step);

// For a job that resumes from `state`: the results of all later steps. With `chosen`, the user has
// asked for that checkpoint although there may be later ones.
absl::StatusOr<std::string> SetAsideLaterResults(const fs::path& run,
                                                 const stored::Checkpoint& state, bool chosen);

}  // namespace rankherd
