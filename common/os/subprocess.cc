#include "common/os/subprocess.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "common/file.h"
#include "common/os/lineage.h"
#include "common/os/socket_link.h"

namespace rankherd {
namespace {

std::vector<std::string> EnvironmentOf(const Subprocess::Options& options) {
  std::vector<std::string> entries;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string name(*entry, std::strcspn(*entry, "="));
    if (!options.env.contains(name) && std::ranges::count(options.withheld, name) == 0)
      entries.emplace_back(*entry);
  }
  for (const auto& [name, value] : options.env) entries.push_back(absl::StrCat(name, "=", value));
  return entries;
}

std::vector<char*> NullTerminated(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (std::string& string : strings) pointers.push_back(string.data());
  pointers.push_back(nullptr);
  return pointers;
}

// Runs between fork and exec, where only async-signal-safe calls are allowed.
[[noreturn]] void BecomeChild(const Subprocess::Options& options, char** argv, char** env,
                              pid_t parent, Lineage lineage, int failure_fd) {
  // Move the descriptors above kSharedFd, so that the dup2() calls below cannot overwrite them.
  const auto moved = [](int fd) { return fcntl(fd, F_DUPFD_CLOEXEC, kSharedFd + 1); };
  failure_fd = moved(failure_fd);
  const int link_fd = moved(options.link_fd);
  const int shared_fd = moved(options.shared_fd);
  if (options.own_session) {
    setsid();
    TakeLineage(lineage);
  } else if (options.own_group) {
    setpgid(0, 0);
  }
  prctl(PR_SET_PDEATHSIG, options.orphan_signal);
  if (getppid() != parent) _exit(1);  // The parent died before the line above.

  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);

  if (options.output_fd >= 0) dup2(options.output_fd, STDERR_FILENO);
  dup2(STDERR_FILENO, STDOUT_FILENO);
  dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
  if (link_fd >= 0) dup2(link_fd, kLinkFd);
  if (shared_fd >= 0) dup2(shared_fd, kSharedFd);
  execve(argv[0], argv, env);
  const int error = errno;
  _exit(write(failure_fd, &error, sizeof error) < 0 ? 126 : 127);
}

// Waits for the child without reaping it. It stays a zombie, so that its pid cannot yet be reused.
std::optional<ExitStatus> AwaitExit(pid_t pid, int flags) {
  siginfo_t info = {};
  if (TEMP_FAILURE_RETRY(waitid(P_PID, pid, &info, WEXITED | WNOWAIT | flags)) != 0)
    return ExitStatus();
  if (info.si_pid == 0) return std::nullopt;
  return info.si_code == CLD_EXITED ? ExitStatus{.code = info.si_status}
                                    : ExitStatus{.signal = info.si_status};
}

}  // namespace

std::string SignalName(int signal) {
  static constexpr std::array kNames = {
      "HUP",  "INT",  "QUIT", "ILL",    "TRAP",   "ABRT",  "BUS",  "FPE",  "KILL", "USR1", "SEGV",
      "USR2", "PIPE", "ALRM", "TERM",   "STKFLT", "CHLD",  "CONT", "STOP", "TSTP", "TTIN", "TTOU",
      "URG",  "XCPU", "XFSZ", "VTALRM", "PROF",   "WINCH", "IO",   "PWR",  "SYS"};
  if (signal < 1 || signal > std::ssize(kNames)) return absl::StrCat("signal ", signal);
  return absl::StrCat("SIG", kNames[signal - 1]);
}

ExitStatus ExitStatus::Decode(int status) {
  return WIFSIGNALED(status) ? ExitStatus{.signal = WTERMSIG(status)}
                             : ExitStatus{.code = WEXITSTATUS(status)};
}

std::string ExitStatus::Describe() const {
  return signal != 0 ? absl::StrCat("was killed by ", SignalName(signal))
                     : absl::StrCat("exited with code ", code);
}

absl::StatusOr<std::unique_ptr<Subprocess>> Subprocess::Start(const Options& options) {
  std::vector<std::string> arguments = options.argv;
  const Lineage lineage = options.own_session ? NewLineage() : 0;
  std::vector<std::string> environment = EnvironmentOf(options);
  std::vector<char*> argv = NullTerminated(arguments);
  std::vector<char*> env = NullTerminated(environment);
  const auto failure = [&](int error) {
    return absl::ErrnoToStatus(error, absl::StrCat("cannot start ", options.argv.front()));
  };

  // A successful exec closes this pipe. If exec fails, the child writes its errno to the pipe.
  std::array<int, 2> fds{};
  if (pipe2(fds.data(), O_CLOEXEC) != 0) return failure(errno);
  const Descriptor failure_reader(fds[0]);
  const pid_t parent = getpid();
  const pid_t pid = fork();
  if (pid == 0) BecomeChild(options, argv.data(), env.data(), parent, lineage, fds[1]);
  int error = errno;
  close(fds[1]);
  if (pid < 0) return failure(error);

  std::unique_ptr<Subprocess> child(new Subprocess(pid, lineage, options.own_group));
  if (TEMP_FAILURE_RETRY(read(fds[0], &error, sizeof error)) > 0) return failure(error);
  return child;
}

Subprocess::~Subprocess() {
  Signal(SIGKILL);
  Wait();
}

void Subprocess::Signal(int signal) {
  const absl::MutexLock lock(mutex_);
  if (!exit_) kill(pid_, signal);
}

std::optional<ExitStatus> Subprocess::Peek() {
  const absl::MutexLock lock(mutex_);
  return exit_ ? exit_ : AwaitExit(pid_, WNOHANG);
}

bool Subprocess::IsStopped() {
  const absl::MutexLock lock(mutex_);
  siginfo_t info = {};
  return !exit_ && waitid(P_PID, pid_, &info, WSTOPPED | WNOWAIT | WNOHANG) == 0 &&
         info.si_pid != 0;
}

ExitStatus Subprocess::Wait() {
  if (!HasExited()) AwaitExit(pid_, 0);
  const absl::MutexLock lock(mutex_);
  if (!exit_) {
    if (lineage_ != 0) KillLineage(pid_, lineage_);
    if (leads_group_) KillProcessGroup(pid_);
    int status = 0;
    TEMP_FAILURE_RETRY(waitpid(pid_, &status, 0));
    exit_ = ExitStatus::Decode(status);
  }
  return *exit_;
}

}  // namespace rankherd
