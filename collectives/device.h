// Readies LibTorch in a worker.
#pragma once

#include <string>

#include "collectives/torch.h"

namespace rankherd {

// `name` is "cpu" or "cuda:N", which becomes this thread's GPU. Throws DEVICE_ERROR if it cannot.
at::Device OpenDevice(const std::string& name);

// LLVM's OpenMP registers each process in /dev/shm, and cleans up only on exit(). Workers are
// killed.
void UnregisterOpenMp();

}  // namespace rankherd
