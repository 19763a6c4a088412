// Deaths and reported errors, and which of several is the cause.
#pragma once

#include "controller/diagnosis/verdict.h"

namespace rankherd {

// The process ended, and nobody had asked it to.
Fault ExitFault(const ProcessRecord& process, const wire::Exit& exit);

// A driver may be passing on what one of its actors returned.
Fault ReportedFault(const JobRecord& job, const ProcessRecord& reporter,
                    const wire::Outcome& outcome);
Fault ReturnedFault(const ProcessRecord& worker, const v1::Error& error);

// Null if there is none. Among faults of one standing, the first to be reported.
const Fault* LeadingFault(const JobRecord& job);

// With all the ranks that have had the same fault.
Verdict JudgeFault(const JobRecord& job, const Fault& leading);

}  // namespace rankherd
