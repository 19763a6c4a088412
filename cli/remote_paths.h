// For `submit` on a machine that may share no file system with the nodes.
#pragma once

#include <filesystem>

#include "cli/controller_client.h"
#include "rankherd/v1/job.pb.h"

namespace rankherd {

// Whether some of the job's inputs are not on this machine, and a node sees each of those.
bool HasInputsOnlyOnNodes(const ControllerClient& client, const v1::JobSpec& job);

// Creates the run folder and returns true; or returns false, and leaves that to the job's driver,
// if the nodes could not write to one that is made here. INVALID_ARGUMENT if nodes were asked, and
// none can use it either way. A folder that `is_new` has just been made for this job.
absl::StatusOr<bool> PrepareRunFolder(const ControllerClient& client, const v1::JobSpec& job,
                                      const std::filesystem::path& folder, bool is_new);

}  // namespace rankherd
