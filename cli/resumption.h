// This file implements --resume for the CLI: it chooses the run to continue and the settings to
// use.

#pragma once

#include "absl/status/statusor.h"
#include "cli/commands.h"
#include "job/job_file.h"

namespace rankherd {

struct LoadedJob {
  JobFile job;
  // The run folder, from --out or from the resumed run. This is empty if the job needs a new one.
  std::string folder;
  // This is true if the run's history could be read on this machine, so that its overrides have
  // been carried over.
  bool knows_history = false;
};

// Loads the job file together with the overrides of the run that is being resumed. Prints which run
// was chosen, which overrides were carried over, and each key whose value changes.
absl::StatusOr<LoadedJob> LoadResumedJob(const JobArguments& arguments);

}  // namespace rankherd
