// This file identifies the build of rankherd and the protocol that it speaks.
#pragma once

#include <string>
#include <string_view>

namespace rankherd {

// Increase this number with every change that could make a controller, an agent and a job's program
// from different builds misunderstand each other.
inline constexpr int kProtocolVersion = 14;

// Returns the release number, such as "0.1.0".
std::string_view Version();

// Returns the git commit that was built, with "-dirty" if there were uncommitted changes, or
// "unknown". cmake/Commit.cmake generates this function.
const char* SourceCommit();

// Returns the release and the commit, as in "0.1.0, commit 1a2b3c4d5e6f".
std::string FullVersion();

// Returns a description such as "rankherd 0.1.0, commit 1a2b3c4d5e6f, protocol 6".
std::string DescribeBuild(std::string_view full_version = FullVersion(),
                          int protocol = kProtocolVersion);

}  // namespace rankherd
