// The log of a long-running process: one timestamped line on stderr for each thing that happens.
#pragma once

#include <cstdio>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"

namespace rankherd {

// A function, since glog and c10 both claim the LOG macro.
template <class... Parts>
void Log(const Parts&... parts) {
  const std::string line = absl::StrCat(
      absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ ", absl::Now(), absl::UTCTimeZone()), parts..., "\n");
  std::fwrite(line.data(), 1, line.size(), stderr);
}

}  // namespace rankherd
