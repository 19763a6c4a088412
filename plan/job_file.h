// Reads a job file into a JobSpec that is complete and consistent.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "rankherd/v1/job.pb.h"

namespace rankherd {

struct JobFile {
  // Those of `env`.
  std::map<std::string, std::string> Secrets() const;

  // Has a name, and a `dp` for each role. Secrets in its `env` are null.
  v1::JobSpec spec;
  // The variables for the job's processes, secrets included. Never stored.
  std::map<std::string, std::string> env;
  std::vector<std::string> warnings;
  // Each of its `files` as it was written, and as it is in `spec`.
  std::map<std::string, std::string> written_files;
};

// Every error is INVALID_ARGUMENT, and names the file and line or the override.
absl::StatusOr<JobFile> LoadJobFile(const std::filesystem::path& path,
                                    const std::vector<std::string>& overrides);

}  // namespace rankherd
