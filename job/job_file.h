// This file reads a job file into a JobSpec that is complete and consistent.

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
  // The resolved job. It has a name and a `dp` for each role, and it contains no secrets.
  v1::JobSpec spec;
  // The resolved job as YAML. Sizes that are derived from the policy's layout are left unset, so
  // that they follow if that layout is overridden later.
  std::string yaml;
  // The environment variables for the job's processes. Those in `secrets` are never stored.
  std::map<std::string, std::string> env;
  std::map<std::string, std::string> secrets;
  std::vector<std::string> warnings;
  // Maps each entry of the job's `files`, as the user wrote it, to its absolute path in `spec`.
  std::map<std::string, std::string> written_files;
  // The overrides that were carried over from earlier commands, followed by this command's.
  Overrides overrides;
};

// Loads the job file, and applies `carried` and then `assignments`, which are the command's
// "key=value" overrides. Every error is INVALID_ARGUMENT, and names the file and line, or the
// override, that caused it.
absl::StatusOr<JobFile> LoadJobFile(const std::filesystem::path& path,
                                    const std::vector<std::string>& assignments,
                                    const Overrides& carried = {});

// Returns the job of `rankherd eval`, which has only the roles that a validation needs, and no
// training data. Its `yaml` has the settings as they were given.
absl::StatusOr<JobFile> LoadEvaluationJob(const std::filesystem::path& path,
                                          const std::vector<std::string>& assignments);

// A serving job has this as its limits on prompts and completions, unless it is given others.
inline constexpr int64_t kUnlimitedTokens = 1 << 24;

// Returns the job of `rankherd serve`, in which only the rollout gets workers. `root` has the model
// and any settings that come with it. The assignments may set only keys that matter for serving.
absl::StatusOr<JobFile> LoadServingJob(Setting root, const std::vector<std::string>& assignments);

// Returns the job's name without validating the rest of the job.
absl::StatusOr<std::string> NameOfJob(const std::filesystem::path& path,
                                      const std::vector<std::string>& assignments);

}  // namespace rankherd
