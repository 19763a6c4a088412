// This file has the initialization that rankherd's processes share.
#pragma once

namespace rankherd {

// Call this first in main(). It starts the log, and makes a fatal signal print a stack.
void InitProcess();

}  // namespace rankherd
