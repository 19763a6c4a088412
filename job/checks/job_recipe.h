// The keys that say what is learnt, and how: those that depend on each other.
#pragma once

#include "job/schema/job_schema.h"

namespace rankherd {

// Checks the data, the rewards and the algorithm, and fills in defaults that follow from other
// keys.
absl::Status ResolveRecipe(BoundJob& job);

}  // namespace rankherd
