// This file finds and kills a process's descendants, even those that have daemonized and so have
// lost their parent, their session and their environment.
#pragma once

#include <sys/types.h>

#include <cstdint>

namespace rankherd {

// A Lineage is a tag that a process's descendants inherit through fork and exec. It is stored as
// the soft RLIMIT_LOCKS, which Linux has not enforced since 2.4, and which another process can read
// without blocking.
using Lineage = uint64_t;

Lineage NewLineage();
// Tags this process with `lineage`, and is async-signal-safe. If the hard limit forbids the value,
// the process's descendants can only be found by their session.
void TakeLineage(Lineage lineage);
Lineage OwnLineage();

// The functions below also clean up in /dev/shm after the processes that they kill. For the same
// purpose they spare Python's resource trackers, which exit by themselves.

// Kills the members of the process group `group`, which must not be this process's.
void KillProcessGroup(pid_t group);
// Kills every other process that is in `session` or carries `lineage`.
void KillLineage(pid_t session, Lineage lineage);
// Kills every other process whose lineage was created by the same process that created `lineage`.
void KillRelatedLineages(Lineage lineage);

}  // namespace rankherd
