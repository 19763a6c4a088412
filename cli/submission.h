// From a job file to what the controller is sent.
#pragma once

#include <filesystem>

#include "absl/status/statusor.h"
#include "cli/commands.h"
#include "plan/job_file.h"
#include "rankherd/wire/actors.pb.h"
#include "rankherd/wire/control.pb.h"

namespace rankherd {

// Also prints the job's warnings, and checks --out.
absl::StatusOr<JobFile> LoadJob(const JobArguments& arguments);

// Without its folder and its files.
absl::StatusOr<wire::GrpoRun> GrpoRunOf(const JobFile& job, const JobArguments& arguments);

wire::Submission GrpoSubmission(const JobFile& job, wire::GrpoRun run,
                                const std::filesystem::path& folder, bool keep_alive);

}  // namespace rankherd
