// How much host memory this process may use.

#pragma once

#include <cstdint>

#include "common/file.h"

namespace rankherd {

// Returns the machine's memory in bytes, or the lowest limit of the control groups that the process
// is in, as in a container or a Slurm job. The arguments are for tests.
int64_t HostMemoryLimit(const fs::path& membership = "/proc/self/cgroup",
                        const fs::path& mount = "/sys/fs/cgroup");

}  // namespace rankherd
