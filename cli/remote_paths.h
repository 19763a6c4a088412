// This file lets `rankherd submit` work from a machine that shares no file system with the nodes.
#pragma once

#include <filesystem>

#include "cli/controller_client.h"
#include "rankherd/v1/job.pb.h"

namespace rankherd {

// Returns true if some of the job's inputs are missing on this machine, and each missing input is
// visible on at least one node.
bool HasInputsOnlyOnNodes(const ControllerClient& client, const v1::JobSpec& job);

// Creates the run folder and returns true. If the nodes could not write to a folder that is created
// here, it returns false, and the job's driver creates the folder instead. Returns INVALID_ARGUMENT
// if no node that was asked can use the folder either way. `is_new` says that `folder` has just
// been created for this job, and so may be removed again.
absl::StatusOr<bool> PrepareRunFolder(const ControllerClient& client, const v1::JobSpec& job,
                                      const std::filesystem::path& folder, bool is_new);

}  // namespace rankherd
