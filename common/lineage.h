// Finds a process's descendants even after they have lost their parent or left its process group.
#pragma once

#include <sys/types.h>

#include <string>

namespace rankherd {

// A session leader gets a value of its own in this variable, and its descendants inherit it.
inline constexpr const char* kLineageVariable = "RANKHERD_LINEAGE";

// Each starts with this process's LineagePrefix().
std::string NewLineage();
const std::string& LineagePrefix();

// Kills every other process that is in `session` or carries `lineage`. To escape, a process would
// have to both leave the session and clear its environment.
void KillLineage(pid_t session, const std::string& lineage);
void KillLineagesWithPrefix(const std::string& prefix);

}  // namespace rankherd
