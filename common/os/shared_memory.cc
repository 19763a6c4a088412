#include "common/os/shared_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <ctime>
#include <system_error>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/detached.h"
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

// Removes the segment at `path` if no process holds it, and returns whether it remains.
bool RemoveIfAbandoned(const fs::path& path) {
  const absl::StatusOr<File> file = File::Open(path, O_RDONLY | O_NOFOLLOW | O_NONBLOCK);
  struct stat status = {};
  if (!file.ok() || fstat(file->fd(), &status) != 0 || !IsSegment(path, status)) return false;
  if (!IsAbandoned(*file, status)) return true;
  unlink(path.c_str());
  return false;
}

// Returns the command line of `pid`, or "?" if the kernel refuses to give it. An empty result means
// that it is not available yet, so a later call may succeed.
std::string ReadCommandLine(pid_t pid, const KernelState& process, absl::Time deadline) {
  const auto read = [pid] {
    return ReadFile(absl::StrCat("/proc/", pid, "/cmdline"), /*max_size=*/1 << 16).value_or("?");
  };
  if (process.state != 'D') return read();
  // This sleep is usually a short wait for the disk or for a lock. But the process may be stuck in
  // the kernel with the lock on its memory, and then the read blocks too.
  try {
    std::future<std::string> command = RunDetached(read);
    if (command.wait_for(absl::ToChronoNanoseconds(deadline - absl::Now())) ==
        std::future_status::ready)
      return command.get();
  } catch (const std::system_error&) {
    return "";  // The processes that are being killed may have used up the limit on threads.
  }
  return "";
}

}  // namespace

void RemoveOpenMpFile(pid_t pid) {
  shm_unlink(absl::StrCat("/", kOpenMpPrefix, pid, "_", getuid()).c_str());
}

bool RemoveAbandonedFiles() {
  const RE2 open_mp(absl::StrCat(kOpenMpPrefix, "([0-9]+)_", getuid()));
  const RE2 segment("ucx_shm_posix_[0-9a-f]+|nccl-[0-9A-Za-z]{6}");
  bool do_segments_remain = false;
  for (const fs::path& path : FolderEntries("/dev/shm")) {
    const std::string name = path.filename().string();
    if (pid_t pid = 0; RE2::FullMatch(name, open_mp, &pid)) {
      if (kill(pid, 0) != 0 && errno == ESRCH) RemoveOpenMpFile(pid);
    } else if (RE2::FullMatch(name, segment)) {
      do_segments_remain |= RemoveIfAbandoned(path);
    }
  }
  return do_segments_remain;
}

bool IsResourceTracker(pid_t pid, absl::Time deadline) {
  const KernelView view(pid);
  do {
    const KernelState process = view.Read();
    if (process.threads != 1 || process.exiting || !absl::StrContains("RSD", process.state)) break;
    // The command line is empty while the kernel is loading a new program into the process.
    if (const std::string command = ReadCommandLine(pid, process, deadline); !command.empty())
      return absl::StrContains(command, ".resource_tracker import main;");
    absl::SleepFor(absl::Milliseconds(1));
  } while (absl::Now() < deadline);
  return false;
}

}  // namespace rankherd
