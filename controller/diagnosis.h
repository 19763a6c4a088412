// Pure functions from evidence to the one error that the user sees.
#pragma once

#include <string>

#include "controller/state.h"

namespace rankherd {

// The process ended, and nobody had asked it to.
v1::Error DiagnoseExit(const ProcessRecord& process, const wire::Exit& exit);

v1::Error DiagnoseFault(const ProcessRecord& reporter, const wire::Outcome& fault);

// A lost connection or a broken collective is what the peers of a dying process see, and they may
// well report before its agent does.
bool MayBeConsequence(const wire::Outcome& fault);

v1::Error DiagnoseNodeLoss(const JobRecord& job, const std::string& node);

// Adds the time, step and phase, the culprits' nodes and pids, and everyone else as affected.
v1::Error CompleteError(v1::Error error, const JobRecord& job, absl::Time now);

}  // namespace rankherd
