// Whether a job may go on from a run's checkpoints, and from which.
#pragma once

#include <map>
#include <string>

#include "actors/policy.h"
#include "rankherd/driver.h"
#include "sharding/mesh.h"
#include "training/recovery/identity.h"
#include "training/run/run_folder.h"

namespace rankherd {

// INVALID_ARGUMENT, with what differs, unless the run's checkpoints are of such a job. `from_step`
// is 0 for the newest, and otherwise must be there. Changes nothing.
absl::Status CheckResumable(const CheckpointShelf& shelf, const Identity& identity, int from_step);

// Brings the policy to the latest finished step that there is: the one that its ranks have kept
// through a fault, or the newest checkpoint that is whole, or the start. An error if there are
// checkpoints and all are damaged. Later ones than that of `from_step` are set aside.
absl::StatusOr<stored::Checkpoint> RestorePolicy(Job& job, const RunFolder& folder,
                                                 const ActorGroup<builtin::Policy>& policy,
                                                 const Mesh& mesh, int from_step);

}  // namespace rankherd
