// Prepares a process of rankherd for its work.
#pragma once

namespace rankherd {

// Call this first in main(). It starts the log, and makes a fatal signal print a stack.
void InitProcess();

}  // namespace rankherd
