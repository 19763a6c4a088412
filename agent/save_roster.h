// SaveRoster tracks the processes on this node whose jobs can save a checkpoint on request, so that
// the agent can ask them to save before it kills them.
#pragma once

#include <atomic>
#include <functional>
#include <map>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

namespace rankherd {

// This class is thread-safe.
class SaveRoster {
 public:
  struct Activity {
    // Whether the process is a driver, or is a worker to which a driver is connected.
    bool has_driver = false;
    // The time since the process last made progress.
    absl::Duration still;
  };

  // The callbacks of one process: `ask` tells it to save and stop, and `observe` reads its
  // activity. Neither may block, and both must stay valid until Remove() is called.
  struct Member {
    std::function<void()> ask;
    std::function<Activity()> observe;
  };

  // When there is no controller, the agent stops waiting for a save once none of the processes has
  // made progress for `timeout`.
  explicit SaveRoster(absl::Duration timeout) : timeout_(timeout) {}

  void Add(int64_t process, Member member) {
    const absl::MutexLock lock(mutex_);
    members_[process] = std::move(member);
  }

  void Remove(int64_t process) {
    const absl::MutexLock lock(mutex_);
    members_.erase(process);
  }

  void set_has_controller(bool has) { has_controller_ = has; }

  void AskAll() {
    const absl::MutexLock lock(mutex_);
    for (const auto& [process, member] : members_) member.ask();
  }

  // Returns whether a job may still finish saving, so that the agent should keep waiting. A
  // connected controller stops the processes once their job has saved or is stuck, so any remaining
  // process is worth waiting for. Without a controller, a save needs a driver and recent progress.
  bool CanStillSave() {
    const absl::MutexLock lock(mutex_);
    if (has_controller_) return !members_.empty();
    bool has_driver = false;
    bool advances = false;
    for (const auto& [process, member] : members_) {
      const Activity activity = member.observe();
      has_driver |= activity.has_driver;
      advances |= activity.still < timeout_;
    }
    return has_driver && advances;
  }

 private:
  const absl::Duration timeout_;
  std::atomic<bool> has_controller_ = false;
  absl::Mutex mutex_;
  std::map<int64_t, Member> members_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rankherd
