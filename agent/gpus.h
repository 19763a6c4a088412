// The GPUs that this node's workers can use.
#pragma once

#include <optional>
#include <string>

namespace rankherd {

// Asks NVML, which is loaded at run time and takes no device memory. 0 in a build without CUDA.
int CountGpus();

// How many of `installed` GPUs CUDA shows under this value of CUDA_VISIBLE_DEVICES.
int CountVisibleGpus(int installed, const std::optional<std::string>& visible_devices);

}  // namespace rankherd
