// This file removes what killed processes would leave in /dev/shm.
#pragma once

#include <sys/types.h>

#include "absl/time/time.h"

namespace rankherd {

// LLVM's OpenMP creates a file for each process that starts it, and removes it only on exit(). The
// file only serves to notice a second copy of the library, so a process also works without it.
void RemoveOpenMpFile(pid_t pid);

// Removes this user's OpenMP files whose processes no longer exist, and this user's segments that
// no process holds. UCX and NCCL unlink a segment's file soon after they create it, so a process
// that is killed in between leaves the file. Returns whether any of the user's segments remain.
bool RemoveAbandonedFiles();

// Returns whether `pid` is a resource tracker of Python's multiprocessing, or of its fork
// multiprocess, and is neither stopped nor exiting. Once the processes that a tracker serves are
// dead, it removes their semaphores and shared memory, and exits. If the process's command line is
// not available, this waits for it until `deadline`, and then returns false.
bool IsResourceTracker(pid_t pid, absl::Time deadline);

}  // namespace rankherd
