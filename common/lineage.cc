#include "common/lineage.h"

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <optional>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/file.h"

namespace rankherd {
namespace {

// `entry` is looked for in each process's environment.
void KillMarked(std::optional<pid_t> session, const std::string& entry) {
  std::set<pid_t> handled = {getpid()};
  // A process may fork between being listed and being killed, so go on until a pass finds nobody.
  for (size_t known = 0; known != handled.size();) {
    known = handled.size();
    std::error_code error;
    for (fs::directory_iterator next("/proc", error), end; next != end; next.increment(error)) {
      pid_t pid = 0;
      if (!absl::SimpleAtoi(next->path().filename().string(), &pid) || handled.contains(pid))
        continue;
      if (getsid(pid) == session ||
          absl::StrContains(ReadFile(next->path() / "environ", 16 << 20).value_or(""), entry)) {
        kill(pid, SIGKILL);
        handled.insert(pid);
      }
    }
  }
}

}  // namespace

const std::string& LineagePrefix() {
  static const auto* const prefix =
      new std::string(absl::StrCat(getpid(), ".", absl::GetCurrentTimeNanos(), "."));
  return *prefix;
}

std::string NewLineage() {
  static std::atomic<int64_t> count = 0;
  return absl::StrCat(LineagePrefix(), count++);
}

void KillLineage(pid_t session, const std::string& lineage) {
  KillMarked(session, absl::StrCat(kLineageVariable, "=", lineage) + '\0');
}

void KillLineagesWithPrefix(const std::string& prefix) {
  KillMarked(std::nullopt, absl::StrCat(kLineageVariable, "=", prefix));
}

}  // namespace rankherd
