// This file decides whether a job may resume from a run's checkpoints, and restores the trained
// models from the best source that is available.
#pragma once

#include <map>
#include <string>

#include "rankherd/driver.h"
#include "training/recovery/identity.h"
#include "training/recovery/snapshot_plan.h"
#include "training/roles/model_actors.h"
#include "training/run/run_folder.h"

namespace rankherd {

// Returns INVALID_ARGUMENT, listing the differences, if the run's newest readable checkpoint does
// not match `identity`. `from_step` is the step to resume from, or 0 for the newest. It is also an
// error if `from_step` has no checkpoint. This function changes no files.
absl::Status CheckResumable(const CheckpointStore& shelf, const Identity& identity, int from_step);

// Returns INVALID_ARGUMENT unless the job can start with the weights and the optimizer state of
// `checkpoint`, which may have been trained on other data.
absl::Status CheckStartingPoint(const fs::path& checkpoint, const Identity& identity);

// Restores all of `models` to the latest finished step that is available for all, and returns that
// step. In order of preference, the source is the state that the ranks have kept through a fault, a
// snapshot, the newest undamaged checkpoint, the checkpoint `start_from` of another run unless that
// is empty, or the initial model. Returns an error if there are checkpoints and all are damaged. If
// `from_step` is not 0, that step's checkpoint is the only one tried, and later checkpoints are
// moved aside. `snapshots` is null if the job takes none. Otherwise its `kept` is set.
absl::StatusOr<wire::FinishedStep> RestoreModels(Job& job, const RunFolder& folder,
                                                 std::span<const TrainedActors> models,
                                                 SnapshotPlan* snapshots, int from_step,
                                                 const fs::path& start_from);

}  // namespace rankherd
