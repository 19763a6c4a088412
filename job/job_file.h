// Reads a job file into a JobSpec that is complete and consistent.

#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "job/job_overrides.h"
#include "rankherd/v1/job.pb.h"

namespace rankherd {

struct JobFile {
  // Has a name and a `dp` for each role, and no secret.
  v1::JobSpec spec;
  // The same as a job file, in which what follows from the policy's layout is left open.
  std::string yaml;
  // The variables for the job's processes. The secrets are never stored.
  std::map<std::string, std::string> env;
  std::map<std::string, std::string> secrets;
  std::vector<std::string> warnings;
  // Each of its `files` as it was written, and as it is in `spec`.
  std::map<std::string, std::string> written_files;
  // Those that were carried over, and then the command's own.
  Overrides overrides;
};

// `assignments` are the command's overrides. Every error is INVALID_ARGUMENT, and names the file
// and line or the override.
absl::StatusOr<JobFile> LoadJobFile(const std::filesystem::path& path,
                                    const std::vector<std::string>& assignments,
                                    const Overrides& carried = {});

// Returns the job's name, for which the job need not be complete.
absl::StatusOr<std::string> NameOfJob(const std::filesystem::path& path,
                                      const std::vector<std::string>& assignments);

}  // namespace rankherd
