// This file turns a job file into the Submission message that is sent to the controller.
#pragma once

#include <filesystem>

#include "absl/status/statusor.h"
#include "cli/commands.h"
#include "cli/resumption.h"
#include "job/job_file.h"
#include "rankherd/wire/control.pb.h"
#include "rankherd/wire/run_request.pb.h"

namespace rankherd {

// Loads the job file with its overrides, including those of a resumed run. If the run folder is
// already known, this also checks that the job may write there.
absl::StatusOr<LoadedJob> LoadJob(const JobArguments& arguments);

void PrintWarnings(const JobFile& job);

// Returns INVALID_ARGUMENT unless the job's own driver and worker programs are executable here.
absl::Status CheckPrograms(const v1::JobSpec& spec);

// Builds the driver's request. The caller must still add the run folder and any files to send.
absl::StatusOr<wire::RunRequest> RunRequestOf(const LoadedJob& loaded,
                                              const JobArguments& arguments);

wire::Submission SubmissionOf(const JobFile& job, wire::RunRequest run,
                              const std::filesystem::path& folder, bool keep_alive);

// Returns what the submission of every job has: its name, device, timeouts and environment.
wire::Submission BareSubmissionOf(const JobFile& job);

}  // namespace rankherd
