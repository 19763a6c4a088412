// Starts a child process, and makes sure that it ends.
#pragma once

#include <sys/types.h>

#include <csignal>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "common/os/lineage.h"

namespace rankherd {

struct ExitStatus {
  int code = 0;
  int signal = 0;

  // "exited with code 3", or "was killed by SIGSEGV".
  std::string Describe() const;

  // From a status of wait(2).
  static ExitStatus Decode(int status);
};

std::string SignalName(int signal);

class Subprocess {
 public:
  struct Options {
    // The first is the program's path.
    std::vector<std::string> argv = {};
    // Set on top of this process's environment.
    std::map<std::string, std::string> env = {};
    // Variables of this process that the child does not inherit.
    std::vector<std::string> withheld = {};
    // Receives stdout and stderr. -1: both go to this process's stderr.
    int output_fd = -1;
    // Becomes the child's kLinkFd.
    int link_fd = -1;
    // Becomes the child's kSharedFd.
    int shared_fd = -1;
    // The child leads a session, out of the terminal's reach, and its descendants end with it.
    bool own_session = false;
    // The child leads a process group in this session, whose members end with it.
    bool own_group = false;
    // Sent to the child when the calling *thread* ends, so call from one that lasts.
    int orphan_signal = SIGKILL;
  };

  // Fails if the program cannot be executed. The child's stdin is /dev/null.
  static absl::StatusOr<std::unique_ptr<Subprocess>> Start(const Options& options);

  // Kills and reaps the child if it still runs.
  ~Subprocess();

  pid_t pid() const { return pid_; }

  // Safe from any thread, and does nothing once the child is reaped.
  void Signal(int signal);

  // Waits for the child, kills what is left of a session or group that it leads, and reaps it.
  ExitStatus Wait();

  // How the child ended, if it has. It is not reaped.
  std::optional<ExitStatus> Peek();

  bool HasExited() { return Peek().has_value(); }
  bool IsStopped();

 private:
  Subprocess(pid_t pid, Lineage lineage, bool leads_group)
      : pid_(pid), lineage_(lineage), leads_group_(leads_group) {}

  const pid_t pid_;
  // 0 unless the child leads a session.
  const Lineage lineage_;
  const bool leads_group_;
  absl::Mutex mutex_;
  std::optional<ExitStatus> exit_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rankherd
