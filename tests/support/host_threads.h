// Runs rankherd's own GPU kernels on the host, with a fiber for each thread of a block.
//
// A warp runs as far as it can before the next one starts, and the order of the warps alternates
// from block to block. So a kernel that lacks a barrier reads shared memory too early, and finds
// NaN there. A barrier or a shuffle that only some threads reach ends the process.
#pragma once

#include "worker/ops/gpu/kernels.h"

namespace rankherd::gpu {

void RunOnHost(const Kernel& kernel, Grid grid);

}  // namespace rankherd::gpu
