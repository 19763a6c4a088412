// From a job file to what the controller is sent.
#pragma once

#include <filesystem>

#include "absl/status/statusor.h"
#include "cli/commands.h"
#include "cli/resumption.h"
#include "job/job_file.h"
#include "rankherd/wire/control.pb.h"
#include "rankherd/wire/run_request.pb.h"

namespace rankherd {

// Also prints the job's warnings, and checks the run folder if that is known.
absl::StatusOr<LoadedJob> LoadJob(const JobArguments& arguments);

void PrintWarnings(const JobFile& job);

// Whether this machine can run the job's own driver and workers.
absl::Status CheckPrograms(const v1::JobSpec& spec);

// Without its folder and its files.
absl::StatusOr<wire::RunRequest> RunRequestOf(const LoadedJob& loaded,
                                              const JobArguments& arguments);

wire::Submission SubmissionOf(const JobFile& job, wire::RunRequest run,
                              const std::filesystem::path& folder, bool keep_alive);

}  // namespace rankherd
