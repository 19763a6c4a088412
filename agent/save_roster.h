// The processes of this node whose jobs would rather be asked to save than be ended.
#pragma once

#include <functional>
#include <map>

#include "absl/synchronization/mutex.h"

namespace rankherd {

// Thread-safe.
class SaveRoster {
 public:
  // `ask` must not block, and may be called until Remove().
  void Add(int64_t process, std::function<void()> ask) {
    const absl::MutexLock lock(mutex_);
    askers_[process] = std::move(ask);
  }

  void Remove(int64_t process) {
    const absl::MutexLock lock(mutex_);
    askers_.erase(process);
  }

  bool empty() {
    const absl::MutexLock lock(mutex_);
    return askers_.empty();
  }

  void AskAll() {
    const absl::MutexLock lock(mutex_);
    for (const auto& [process, ask] : askers_) ask();
  }

 private:
  absl::Mutex mutex_;
  std::map<int64_t, std::function<void()>> askers_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rankherd
