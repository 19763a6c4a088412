// This file reads the kernel's view of a process from /proc.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <string>
#include <string_view>

#include "common/file.h"

namespace rankherd {

struct KernelState {
  // The state letter that ps(1) shows, such as 'R', 'S' or 'D'.
  char state = '?';
  bool exiting = false;
  // The status in the format of wait(2). It is 0 until the process is exiting, and also if the
  // kernel does not expose it.
  int exit_status = 0;
  int64_t resident_bytes = 0;
  int64_t threads = 0;
};

KernelState ParseProcessStat(std::string_view line);

// KernelView reads the state of one process. It keeps the stat file open, so Read() never reports
// on another process that reuses the pid. It is thread-safe.
class KernelView {
 public:
  explicit KernelView(pid_t pid);

  KernelState Read() const;
  // Returns the process's state and the kernel function in which it sleeps, for example
  // "D (uninterruptible) in nfs_wait_on_request".
  std::string Describe() const;

 private:
  const fs::path folder_;
  const Descriptor stat_;
};

}  // namespace rankherd
