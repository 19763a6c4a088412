// Which rankherd this is.
#pragma once

#include <string>
#include <string_view>

namespace rankherd {

// Raised whenever a controller, an agent and a job's program of different builds could
// misunderstand each other.
inline constexpr int kProtocolVersion = 10;

// As in "0.1.0".
std::string_view Version();

// That of the sources, with "-dirty" if they had changes, or "unknown". cmake/Commit.cmake writes
// it.
const char* SourceCommit();

// As in "0.1.0, commit 1a2b3c4d5e6f".
std::string FullVersion();

// As in "rankherd 0.1.0, commit 1a2b3c4d5e6f, protocol 6". Old builds tell no version.
std::string DescribeBuild(std::string_view full_version = FullVersion(),
                          int protocol = kProtocolVersion);

}  // namespace rankherd
