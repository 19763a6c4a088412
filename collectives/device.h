// Readies LibTorch in a worker.
#pragma once

#include <string>
#include <string_view>

#include "collectives/torch.h"
#include "rankherd/error.h"

namespace rankherd {

// `name` is "cpu" or "cuda:N", which becomes this thread's GPU. Throws DEVICE_ERROR if it cannot.
at::Device OpenDevice(const std::string& name);

// The error of a call to CUDA or NCCL that returned `code`.
v1::Error DeviceError(at::Device device, std::string_view call, int code, std::string_view text);

// LLVM's OpenMP registers each process in /dev/shm, and cleans up only on exit(). Workers are
// killed.
void UnregisterOpenMp();

}  // namespace rankherd
