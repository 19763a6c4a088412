// This file turns process exits and reported errors into faults, and picks the root cause from
// several faults.
#pragma once

#include "controller/diagnosis/verdict.h"

namespace rankherd {

// Returns the fault for a process that exited unexpectedly or could not be started.
Fault ExitFault(const ProcessRecord& process, const wire::Exit& exit);

// Returns the fault for an error that `reporter` has reported. If a driver passes on an error that
// one of its actors returned, the fault is attributed to that actor's process.
Fault ReportedFault(const JobRecord& job, const ProcessRecord& reporter,
                    const wire::Outcome& outcome);
Fault ReturnedFault(const ProcessRecord& worker, const v1::Error& error);

// Returns the fault that is most likely the root cause, or null if the job has no faults. Among
// equally likely faults, the one that was reported first wins.
const Fault* LeadingFault(const JobRecord& job);

// Returns the verdict for `leading`. It blames every rank that has had the same fault.
Verdict JudgeFault(const JobRecord& job, const Fault& leading);

}  // namespace rankherd
