// This file checks the job keys for data, rewards and the RL algorithm that depend on each other.
#pragma once

#include "job/schema/job_schema.h"

namespace rankherd {

// Checks the data, the rewards and the algorithm, and fills in defaults that follow from other
// keys.
absl::Status ResolveRecipe(BoundJob& job);

}  // namespace rankherd
