// OomWatch tells a kill by the kernel's OOM killer from any other SIGKILL, by watching the cgroup's
// `oom_kill` counter.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>

#include "absl/time/time.h"
#include "common/file.h"

namespace rankherd {

// Returns the file that holds the `oom_kill` counter of this process's cgroup (v1 or v2), or an
// empty path if there is none. Only tests pass the arguments.
fs::path FindOomCounter(const fs::path& membership = "/proc/self/cgroup",
                        const fs::path& mount = "/sys/fs/cgroup");

class OomWatch {
 public:
  explicit OomWatch(fs::path counter)
      : counter_(std::move(counter)), older_(Read()), newer_(older_) {}

  // Samples the counter, at most once a second. If this is called often, HasRisen() ignores kills
  // that are more than a second or two old.
  void Update(absl::Time now);

  bool HasRisen() const { return older_ && Read() > older_; }

 private:
  std::optional<int64_t> Read() const;

  fs::path counter_;
  // The last two samples of the counter. HasRisen() compares with the older one, because the newer
  // one may have been taken after a kill but before the victim's death was noticed.
  std::optional<int64_t> older_;
  std::optional<int64_t> newer_;
  absl::Time read_at_;
};

}  // namespace rankherd
