#include "common/os/memory_limit.h"

#include <unistd.h>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "re2/re2.h"

namespace rankherd {
namespace {

struct LimitedGroup {
  fs::path folder;
  bool is_version_1;
  int64_t limit;
};

// Returns those of the process's cgroups and their ancestors that have a memory limit.
std::vector<LimitedGroup> LimitedGroups(const fs::path& membership, const fs::path& mount) {
  std::vector<LimitedGroup> found;
  const std::string groups = ReadFile(membership, 64 << 10).value_or("");
  for (const std::string_view line : absl::StrSplit(groups, '\n')) {
    const std::vector<std::string_view> parts = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (parts.size() != 3 || !(parts[1].empty() || parts[1] == "memory")) continue;
    const char* name = parts[1].empty() ? "memory.max" : "memory.limit_in_bytes";
    for (fs::path group = fs::path(parts[2]).relative_path();; group = group.parent_path()) {
      const fs::path folder = mount / parts[1] / group;
      if (int64_t limit = 0; absl::SimpleAtoi(ReadFile(folder / name, 100).value_or(""), &limit))
        found.push_back({folder, !parts[1].empty(), limit});
      if (group.empty()) break;
    }
  }
  return found;
}

// Returns the number that follows `name` at the start of a line of the file, or `otherwise`.
int64_t FigureIn(const fs::path& file, const std::string& name, int64_t otherwise = 0) {
  RE2::PartialMatch(ReadFile(file, 64 << 10).value_or(""), "(?m)^" + name + R"( +(\d+))",
                    &otherwise);
  return otherwise;
}

}  // namespace

int64_t HostMemoryLimit(const fs::path& membership, const fs::path& mount) {
  int64_t lowest = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const LimitedGroup& group : LimitedGroups(membership, mount))
    lowest = std::min(lowest, group.limit);
  return lowest;
}

int64_t HostMemoryAvailable(const fs::path& membership, const fs::path& mount,
                            const fs::path& meminfo) {
  int64_t lowest =
      1024 * FigureIn(meminfo, "MemAvailable:", HostMemoryLimit(membership, mount) / 1024);
  for (const auto& [folder, is_version_1, limit] : LimitedGroups(membership, mount)) {
    const fs::path stat = folder / "memory.stat";
    const int64_t used = is_version_1 ? FigureIn(stat, "total_rss") + FigureIn(stat, "total_shmem")
                                      : FigureIn(stat, "anon") + FigureIn(stat, "shmem");
    lowest = std::min(lowest, limit - used);
  }
  return std::max<int64_t>(lowest, 0);
}

}  // namespace rankherd
