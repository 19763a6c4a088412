// Diagnosis is a pure function from a job's evidence to the single error that its user sees.
#pragma once

#include <optional>

#include "controller/diagnosis/verdict.h"

namespace rankherd {

// Returns the root cause of the job's trouble, or nullopt if the job is healthy or it is too early
// to tell.
std::optional<Verdict> Diagnose(const JobRecord& job, const ObserverClock& clock);

// Returns the verdict's error, filled in with the job's step and phase, the affected actors, stack
// traces, recent collectives and `job.waits`.
v1::Error CompleteError(Verdict verdict, const JobRecord& job);

}  // namespace rankherd
