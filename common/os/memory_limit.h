// This file finds out how much host memory the process may use.

#pragma once

#include <cstdint>

#include "common/file.h"

namespace rankherd {

// Returns the machine's memory in bytes, or the lowest limit of the process's cgroups if that is
// less, as in a container or a Slurm job. Only tests pass the arguments.
int64_t HostMemoryLimit(const fs::path& membership = "/proc/self/cgroup",
                        const fs::path& mount = "/sys/fs/cgroup");

// Returns the bytes that can still be allocated within that limit without swapping. The page cache
// counts as free.
int64_t HostMemoryAvailable(const fs::path& membership = "/proc/self/cgroup",
                            const fs::path& mount = "/sys/fs/cgroup",
                            const fs::path& meminfo = "/proc/meminfo");

}  // namespace rankherd
