// This file warns when the CLI itself is stuck in a wait, as the controller does for a job's
// processes.

#pragma once

namespace rankherd {

// Starts the watchdog thread. The thread blocks all signals, and runs until the process exits.
void WatchForStalls();

}  // namespace rankherd
