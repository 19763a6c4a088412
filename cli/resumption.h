// What --resume means for a command: which run it continues, and with which settings.

#pragma once

#include "absl/status/statusor.h"
#include "cli/commands.h"
#include "job/job_file.h"

namespace rankherd {

struct LoadedJob {
  JobFile job;
  // That of --out or of the resumed run. It is empty if the job is to get a new one.
  std::string folder;
  // The run folder is on this machine, and its overrides have been carried over.
  bool knows_history = false;
};

// Prints the run that it has chosen, what it has carried over, and each key that changes.
absl::StatusOr<LoadedJob> LoadResumedJob(const JobArguments& arguments);

}  // namespace rankherd
