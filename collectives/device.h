// This file initializes LibTorch and its device in a worker process.
#pragma once

#include <string>
#include <string_view>

#include "collectives/torch.h"
#include "rankherd/error.h"

namespace rankherd {

// Opens `name`, which is "cpu" or "cuda:N". A GPU becomes this thread's current device. Throws
// DEVICE_ERROR if CUDA cannot use that GPU.
at::Device OpenDevice(const std::string& name);

// Returns the DEVICE_ERROR for a CUDA or NCCL call that failed with `code`.
v1::Error DeviceError(at::Device device, std::string_view call, int code, std::string_view text);

// Removes this process's OpenMP file from /dev/shm now, in case no process of the node survives to
// clean up after this one.
void UnregisterOpenMp();

}  // namespace rankherd
