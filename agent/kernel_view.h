// What the kernel says of a process, through /proc.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <string>
#include <string_view>

#include "common/file.h"

namespace rankherd {

struct KernelState {
  // As in ps(1).
  char state = '?';
  bool exiting = false;
  // As of wait(2), once it is exiting. 0 also where the kernel does not tell.
  int exit_status = 0;
  int64_t resident_bytes = 0;
};

KernelState ParseProcessStat(std::string_view line);

// Thread-safe. It stays with its process even if the id is used again.
class KernelView {
 public:
  explicit KernelView(pid_t pid);

  KernelState Read() const;
  // As in "D (uninterruptible) in nfs_wait_on_request".
  std::string Describe() const;

 private:
  const fs::path folder_;
  const Descriptor stat_;
};

}  // namespace rankherd
