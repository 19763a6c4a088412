// Runs rankherd's own kernels. Unlike LibTorch's, their source also compiles for the host.
#pragma once

#include "tests/simulated_gpu/stream.h"

namespace rankherd::simulated_gpu {

// If `symbol` is the entry point of one of those kernels, returns a task that runs it on a copy of
// its argument. Otherwise returns null.
Task OwnKernel(const char* symbol, dim3 grid, dim3 block, void** arguments);

}  // namespace rankherd::simulated_gpu
