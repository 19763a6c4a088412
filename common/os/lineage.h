// Finds a process's descendants even after they have lost their parent, their session and their
// environment.
#pragma once

#include <sys/types.h>

#include <cstdint>

namespace rankherd {

// A mark that is inherited through fork and exec. It is kept as the soft RLIMIT_LOCKS, which Linux
// has not enforced since 2.4, and which can be read without waiting for the process.
using Lineage = uint64_t;

Lineage NewLineage();
// Async-signal-safe. Where the hard limit forbids it, descendants are known by their session alone.
void TakeLineage(Lineage lineage);
Lineage OwnLineage();

// Kills every other process that is in `session` or carries `lineage`.
void KillLineage(pid_t session, Lineage lineage);
// Kills every other process whose lineage was made by the process that made this one.
void KillRelatedLineages(Lineage lineage);

}  // namespace rankherd
