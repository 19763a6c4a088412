#include "common/os/shared_memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/file.h"
#include "common/os/kernel_view.h"
#include "re2/re2.h"

namespace rankherd {
namespace {

constexpr std::string_view kOpenMpPrefix = "__KMP_REGISTERED_LIB_";

}  // namespace

void RemoveOpenMpFile(pid_t pid) {
  shm_unlink(absl::StrCat("/", kOpenMpPrefix, pid, "_", getuid()).c_str());
}

void RemoveOrphanedOpenMpFiles() {
  const RE2 name(absl::StrCat(kOpenMpPrefix, "([0-9]+)_", getuid()));
  for (const fs::path& file : FolderEntries("/dev/shm")) {
    pid_t pid = 0;
    if (RE2::FullMatch(file.filename().string(), name, &pid) && kill(pid, 0) != 0 && errno == ESRCH)
      RemoveOpenMpFile(pid);
  }
}

bool IsResourceTracker(pid_t pid) {
  // Reading a command line blocks while a thread of that process is stuck in the kernel with the
  // lock on its memory. The state can always be read, so it comes first and excludes such
  // processes.
  const KernelState process = KernelView(pid).Read();
  if (process.threads != 1 || (process.state != 'S' && process.state != 'R')) return false;
  const absl::StatusOr<std::string> command =
      ReadFile(absl::StrCat("/proc/", pid, "/cmdline"), /*max_size=*/1 << 16);
  return command.ok() && absl::StrContains(*command, ".resource_tracker import main;");
}

}  // namespace rankherd
