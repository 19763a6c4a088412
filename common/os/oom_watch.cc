#include "common/os/oom_watch.h"

#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace rankherd {

fs::path FindOomCounter(const fs::path& membership, const fs::path& mount) {
  for (const std::string_view line :
       absl::StrSplit(ReadFile(membership, 64 << 10).value_or(""), '\n')) {
    const std::vector<std::string_view> parts = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (parts.size() != 3 || !(parts[1].empty() || parts[1] == "memory")) continue;
    const char* name = parts[1].empty() ? "memory.events" : "memory.oom_control";
    // Search upward, because a container may see its own cgroup as the root, and a leaf cgroup may
    // lack the memory controller.
    for (fs::path group = fs::path(parts[2]).relative_path();; group = group.parent_path()) {
      if (fs::path counter = mount / parts[1] / group / name; Exists(counter)) return counter;
      if (group.empty()) break;
    }
  }
  return {};
}

void OomWatch::Update(absl::Time now) {
  if (now - read_at_ < absl::Seconds(1)) return;
  read_at_ = now;
  older_ = std::exchange(newer_, Read());
}

std::optional<int64_t> OomWatch::Read() const {
  for (std::string_view line : absl::StrSplit(ReadFile(counter_, 4096).value_or(""), '\n')) {
    int64_t kills = 0;
    if (absl::ConsumePrefix(&line, "oom_kill ") && absl::SimpleAtoi(line, &kills)) return kills;
  }
  return std::nullopt;
}

}  // namespace rankherd
