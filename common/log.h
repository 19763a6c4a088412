// The log of a long-running process: one timestamped line on stderr for each thing that happens.
#pragma once

#include <cstdio>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/text.h"

namespace rankherd {

// A function, since glog and c10 both claim the LOG macro.
template <class... Parts>
void Log(const Parts&... parts) {
  const std::string line = absl::StrCat(Timestamp(absl::Now()), " ", parts..., "\n");
  std::fwrite(line.data(), 1, line.size(), stderr);
}

}  // namespace rankherd
