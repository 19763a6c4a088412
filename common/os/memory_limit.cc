#include "common/os/memory_limit.h"

#include <unistd.h>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"

namespace rankherd {

int64_t HostMemoryLimit(const fs::path& membership, const fs::path& mount) {
  int64_t lowest = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  const std::string groups = ReadFile(membership, 64 << 10).value_or("");
  for (const std::string_view line : absl::StrSplit(groups, '\n')) {
    const std::vector<std::string_view> parts = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (parts.size() != 3 || !(parts[1].empty() || parts[1] == "memory")) continue;
    const char* name = parts[1].empty() ? "memory.max" : "memory.limit_in_bytes";
    for (fs::path group = fs::path(parts[2]).relative_path();; group = group.parent_path()) {
      const std::string text = ReadFile(mount / parts[1] / group / name, 100).value_or("");
      if (int64_t limit = 0; absl::SimpleAtoi(text, &limit)) lowest = std::min(lowest, limit);
      if (group.empty()) break;
    }
  }
  return lowest;
}

}  // namespace rankherd
