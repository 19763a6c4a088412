// Subprocess starts a child process, and makes sure that the child does not outlive its owner.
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

  // Returns a phrase such as "exited with code 3" or "was killed by SIGSEGV".
  std::string Describe() const;

  // Converts a status that wait(2) has returned.
  static ExitStatus Decode(int status);
};

std::string SignalName(int signal);

class Subprocess {
 public:
  struct Options {
    // The command line, whose first element is the program's path.
    std::vector<std::string> argv = {};
    // Environment variables that the child gets in addition to those of this process.
    std::map<std::string, std::string> env = {};
    // The names of this process's environment variables that the child must not inherit.
    std::vector<std::string> withheld = {};
    // The descriptor that receives the child's stdout and stderr. If this is -1, both go to this
    // process's stderr.
    int output_fd = -1;
    // The descriptor that the child gets as kLinkFd, or -1 for none.
    int link_fd = -1;
    // The descriptor that the child gets as kSharedFd, or -1 for none.
    int shared_fd = -1;
    // If this is set, the child leads a new session, so the terminal's signals do not reach it.
    // When it ends, KillLineage() kills its descendants.
    bool own_session = false;
    // If this is set, the child leads a new process group in this session. When it ends,
    // KillProcessGroup() kills the group's members.
    bool own_group = false;
    // The signal that the child gets when the *thread* that called Start() ends (PR_SET_PDEATHSIG).
    // Call Start() from a thread that outlives the child.
    int orphan_signal = SIGKILL;
  };

  // Starts the child, with /dev/null as its stdin. It fails if the program cannot be executed.
  static absl::StatusOr<std::unique_ptr<Subprocess>> Start(const Options& options);

  // Kills and reaps the child if it still runs.
  ~Subprocess();

  pid_t pid() const { return pid_; }

  // Sends a signal to the child, unless the child has been reaped. It is thread-safe.
  void Signal(int signal);

  // Waits for the child to exit, kills the rest of any session or group that it leads, and reaps
  // it.
  ExitStatus Wait();

  // Returns the child's exit status, or nullopt if it still runs. It does not reap the child.
  std::optional<ExitStatus> Peek();

  bool HasExited() { return Peek().has_value(); }
  bool IsStopped();

 private:
  Subprocess(pid_t pid, Lineage lineage, bool leads_group)
      : pid_(pid), lineage_(lineage), leads_group_(leads_group) {}

  const pid_t pid_;
  // The tag of the child's descendants, or 0 unless the child leads a session.
  const Lineage lineage_;
  const bool leads_group_;
  absl::Mutex mutex_;
  std::optional<ExitStatus> exit_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rankherd
