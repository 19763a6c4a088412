#include "common/os/shared_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <ctime>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/file.h"
#include "common/os/kernel_view.h"
#include "re2/re2.h"

namespace rankherd {
namespace {

constexpr std::string_view kOpenMpPrefix = "__KMP_REGISTERED_LIB_";

// Returns whether this user's UCX or NCCL has created the file. A name of NCCL's could also be a
// word, so the file must have the mode that mkstemp() gives it.
bool IsSegment(const fs::path& path, const struct stat& status) {
  return status.st_uid == geteuid() && S_ISREG(status.st_mode) &&
         (!path.filename().string().starts_with("nccl-") || (status.st_mode & ALLPERMS) == 0600);
}

// The kernel grants a read lease only if no process has the file open or mapped for writing. Unlike
// a search of /proc, that also covers the processes of other containers that share /dev/shm.
bool IsAbandoned(const File& file, const struct stat& status) {
  // The creator of a new, empty file may still be inside open(), and so not yet count as a writer.
  if (status.st_size == 0 && std::time(nullptr) - status.st_mtime < 10) return false;
  // If a writer opens the file now, it breaks the lease. The usual SIGIO would end this process.
  return fcntl(file.fd(), F_SETSIG, SIGURG) == 0 && fcntl(file.fd(), F_SETLEASE, F_RDLCK) == 0;
}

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

bool RemoveAbandonedSegments() {
  const RE2 name("ucx_shm_posix_[0-9a-f]+|nccl-[0-9A-Za-z]{6}");
  bool do_others_remain = false;
  for (const fs::path& path : FolderEntries("/dev/shm")) {
    if (!RE2::FullMatch(path.filename().string(), name)) continue;
    const absl::StatusOr<File> file = File::Open(path, O_RDONLY | O_NOFOLLOW | O_NONBLOCK);
    struct stat status = {};
    if (!file.ok() || fstat(file->fd(), &status) != 0 || !IsSegment(path, status)) continue;
    if (IsAbandoned(*file, status)) {
      unlink(path.c_str());
    } else {
      do_others_remain = true;
    }
  }
  return do_others_remain;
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
