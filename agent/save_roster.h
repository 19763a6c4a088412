// The processes of this node whose jobs would rather be asked to save than be ended.
#pragma once

#include <atomic>
#include <functional>
#include <map>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

namespace rankherd {

// Thread-safe.
class SaveRoster {
 public:
  struct Activity {
    // The process is a driver, or one is connected to it.
    bool has_driver = false;
    absl::Duration still;
  };

  // Neither function may block. Both may be called until Remove().
  struct Member {
    std::function<void()> ask;
    std::function<Activity()> observe;
  };

  // Without a controller, processes that have all stood still for `patience` are given up.
  explicit SaveRoster(absl::Duration patience) : patience_(patience) {}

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

  // Returns whether waiting can still do any good. A controller ends the processes once their job
  // has saved or is stuck. Without one, that has to be told from the processes themselves.
  bool MayYetSave() {
    const absl::MutexLock lock(mutex_);
    if (has_controller_) return !members_.empty();
    bool has_driver = false;
    bool advances = false;
    for (const auto& [process, member] : members_) {
      const Activity activity = member.observe();
      has_driver |= activity.has_driver;
      advances |= activity.still < patience_;
    }
    return has_driver && advances;
  }

 private:
  const absl::Duration patience_;
  std::atomic<bool> has_controller_ = false;
  absl::Mutex mutex_;
  std::map<int64_t, Member> members_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rankherd
