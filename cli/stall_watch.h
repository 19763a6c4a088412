// Names a wait of this command's own that does not advance, as the controller does for a job's.

#pragma once

namespace rankherd {

// Starts a thread that takes no signal, and that lasts as long as the process.
void WatchForStalls();

}  // namespace rankherd
