// Chooses the run folder of a command that has no --out.

#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "common/file.h"

namespace rankherd {

// Creates runs/NAME, or the one after the highest of runs/NAME-2, runs/NAME-3 and so on.
absl::StatusOr<fs::path> NewRunFolder(const std::string& name);

// Returns the one of those in which a job of that name was started last, if there is any.
std::optional<fs::path> LatestRunFolder(const std::string& name);

}  // namespace rankherd
