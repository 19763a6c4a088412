// For `submit` on a machine that may share no file system with the nodes.
#pragma once

#include <filesystem>

#include "cli/controller_client.h"
#include "rankherd/v1/job.pb.h"

namespace rankherd {

// Whether some of the job's inputs are not on this machine, and a node sees each of those.
bool HasInputsOnlyOnNodes(const ControllerClient& client, const v1::JobSpec& job);

// Creates the run folder, unless only the nodes can. INVALID_ARGUMENT if nodes were asked, and none
// could use it. Returns whether it is on this machine.
absl::StatusOr<bool> PrepareRunFolder(const ControllerClient& client, const v1::JobSpec& job,
                                      const std::filesystem::path& folder);

}  // namespace rankherd
