// Tells the kernel's out-of-memory kill from any other SIGKILL, by the control group's count of
// them.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>

#include "absl/time/time.h"
#include "common/file.h"

namespace rankherd {

// The file with that count for this process's group, of version 1 or 2. Empty if there is none. The
// arguments are for tests.
fs::path FindOomCounter(const fs::path& membership = "/proc/self/cgroup",
                        const fs::path& mount = "/sys/fs/cgroup");

class OomWatch {
 public:
  explicit OomWatch(fs::path counter)
      : counter_(std::move(counter)), older_(Read()), newer_(older_) {}

  // Called often, it makes HasRisen() forget kills that are more than a second or two old.
  void Update(absl::Time now);

  bool HasRisen() const { return older_ && Read() > older_; }

 private:
  std::optional<int64_t> Read() const;

  fs::path counter_;
  // Two, as the newer may have been read between a kill and the death.
  std::optional<int64_t> older_;
  std::optional<int64_t> newer_;
  absl::Time read_at_;
};

}  // namespace rankherd
