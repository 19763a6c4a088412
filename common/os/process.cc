#include "common/os/process.h"

#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>

#include "absl/time/clock.h"

namespace rankherd {
namespace {

sigset_t StopSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGINT);
  sigaddset(&signals, SIGTERM);
  for (const int signal : kWarningSignals) sigaddset(&signals, signal);
  sigaddset(&signals, SIGQUIT);
  struct sigaction hangup = {};
  sigaction(SIGHUP, nullptr, &hangup);
  // Under nohup, SIGHUP is ignored and must stay so.
  if (hangup.sa_handler != SIG_IGN) sigaddset(&signals, SIGHUP);
  return signals;
}

}  // namespace

std::filesystem::path ProgramPath() { return std::filesystem::read_symlink("/proc/self/exe"); }

std::filesystem::path ProgramFolder() { return ProgramPath().parent_path(); }

bool OnMainThread() { return syscall(SYS_gettid) == getpid(); }

std::optional<std::string> GetEnv(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

void RaiseOpenFileLimit() {
  rlimit limit = {};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

void BlockStopSignals() {
  const sigset_t signals = StopSignals();
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

int AwaitStopSignal(absl::Duration timeout) {
  const sigset_t signals = StopSignals();
  const absl::Time deadline = absl::Now() + timeout;
  do {
    const timespec wait =
        absl::ToTimespec(std::clamp(deadline - absl::Now(), absl::ZeroDuration(), absl::Hours(1)));
    const int signal = sigtimedwait(&signals, nullptr, &wait);
    if (std::ranges::count(kWarningSignals, signal) > 0) return SIGUSR1;
    if (signal > 0) return signal == SIGQUIT ? SIGINT : signal;
  } while (absl::Now() < deadline);
  return 0;
}

}  // namespace rankherd
