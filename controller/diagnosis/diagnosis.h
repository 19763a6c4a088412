// A pure function from a job's evidence to the one error that its user sees.
#pragma once

#include <optional>

#include "controller/diagnosis/verdict.h"

namespace rankherd {

// Nothing, if the job is well or it is too early to say.
std::optional<Verdict> Diagnose(const JobRecord& job, const ObserverClock& clock);

// Adds the step and phase, everyone else as affected, the stacks and rings, and `job.waits`.
v1::Error CompleteError(Verdict verdict, const JobRecord& job);

}  // namespace rankherd
