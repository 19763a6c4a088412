// This file chooses the steps whose checkpoints checkpoint.keep_best keeps.
#pragma once

#include "rankherd/run.h"
#include "rankherd/stored/checkpoint.pb.h"

namespace rankherd {

bool IsAmongBest(const stored::Checkpoint& state, int step);

// Enters the step of `state` into its list of the best, if `validation` earns it a place. Of two
// equally good steps, the earlier one stays. Steps that were validated in another way also stay.
// The list then begins with the best step that was validated in this way.
void RankAmongBest(const Metrics& validation, const v1::JobSpec& spec, stored::Checkpoint& state);

}  // namespace rankherd
