#include "common/os/lineage.h"

#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <random>
#include <set>

#include "absl/functional/function_ref.h"
#include "absl/strings/numbers.h"
#include "absl/time/clock.h"
#include "common/file.h"
#include "common/os/shared_memory.h"

namespace rankherd {
namespace {

// From its highest bit down, a lineage consists of the tag 01, random bits that identify the
// process that created it, and a counter.
constexpr int kCountBits = 22;
constexpr int kTagShift = 62;

// No realistic resource limit has the tag 01, and RLIM_INFINITY has the tag 11.
bool IsLineage(uint64_t limit) { return limit >> kTagShift == 1; }

Lineage LineageOf(pid_t pid) {
  rlimit limit = {};
  return prlimit(pid, RLIMIT_LOCKS, nullptr, &limit) == 0 ? limit.rlim_cur : 0;
}

// Returns whether it has spared a resource tracker.
bool KillEach(absl::FunctionRef<bool(pid_t)> matches) {
  std::set<pid_t> handled = {getpid()};
  bool has_spared = false;
  // All processes share this deadline, so that several stuck ones delay the rest no more than one.
  const absl::Time deadline = absl::Now() + absl::Seconds(1);
  // A process may fork between being listed and being killed, so repeat until a pass finds no new
  // one.
  for (size_t known = 0; known != handled.size();) {
    known = handled.size();
    std::error_code error;
    for (fs::directory_iterator next("/proc", error), end; next != end; next.increment(error)) {
      pid_t pid = 0;
      if (!absl::SimpleAtoi(next->path().filename().string(), &pid) || handled.contains(pid) ||
          !matches(pid))
        continue;
      handled.insert(pid);
      if (IsResourceTracker(pid, deadline)) {
        has_spared = true;
      } else {
        kill(pid, SIGKILL);
      }
    }
  }
  for (const pid_t pid : handled) RemoveOpenMpFile(pid);
  return has_spared;
}

void KillDescendants(absl::FunctionRef<bool(pid_t)> matches) {
  KillEach(matches);
  // A descendant that died together with its parent may be gone before any pass has seen it.
  RemoveAbandonedFiles();
}

}  // namespace

Lineage NewLineage() {
  static const uint64_t maker = [] {
    std::random_device random;
    return (uint64_t{random()} << 32 | random()) >> (64 - kTagShift + kCountBits);
  }();
  static std::atomic<uint64_t> count = 0;
  return uint64_t{1} << kTagShift | maker << kCountBits | count++ % (1 << kCountBits);
}

void TakeLineage(Lineage lineage) {
  rlimit limit = {};
  getrlimit(RLIMIT_LOCKS, &limit);
  limit.rlim_cur = lineage;
  setrlimit(RLIMIT_LOCKS, &limit);
}

Lineage OwnLineage() { return LineageOf(0); }

void KillProcessGroup(pid_t group) {
  // Unlike the search, killpg() needs no descriptor and cannot miss a process that keeps forking.
  if (!KillEach([&](pid_t pid) { return getpgid(pid) == group; })) killpg(group, SIGKILL);
}

void KillLineage(pid_t session, Lineage lineage) {
  KillDescendants([&](pid_t pid) {
    return getsid(pid) == session || (IsLineage(lineage) && LineageOf(pid) == lineage);
  });
}

void KillRelatedLineages(Lineage lineage) {
  if (!IsLineage(lineage)) return;
  KillDescendants([&](pid_t pid) { return LineageOf(pid) >> kCountBits == lineage >> kCountBits; });
}

}  // namespace rankherd
