// This file chooses the run folder for a command that was given no --out.

#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "common/file.h"

namespace rankherd {

// Creates and returns a new run folder. The first run of a job gets runs/NAME, and each later one
// gets the next number after the highest of runs/NAME-2, runs/NAME-3 and so on.
absl::StatusOr<fs::path> NewRunFolder(const std::string& name);

// Returns the folder under runs/ in which a job called `name` was started most recently, if any.
std::optional<fs::path> LatestRunFolder(const std::string& name);

}  // namespace rankherd
