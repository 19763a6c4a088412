// Keeps a slot out of use for as long as its GPU holds the memory of a process that has ended.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "agent/gpus.h"
#include "rankherd/wire/control.pb.h"

namespace rankherd {

// Memory counts as free once no more is in use than before the process began. Slots share the GPUs
// in turn; a slot of -1 is none. Thread-safe.
class SlotGuard {
 public:
  // A driver takes a moment to free a dead process's memory; `patience` is for that.
  SlotGuard(const Gpus& gpus, int slots, absl::Duration patience = absl::Seconds(3));

  // Never blocks.
  void Occupy(int slot);
  // Once the slot's process is reaped. It returns when the slot is free, or has been set aside.
  void Vacate(int slot);
  // Frees what it can of those that are set aside. Call it now and then.
  void Recheck();

  // Tells of each slot that differs from `known`, which it brings up to date.
  void TellNews(std::map<int, std::string>& known,
                absl::FunctionRef<void(const wire::SlotNews&)> tell);

 private:
  struct Device {
    int occupants = 0;
    // Of occupants, so that a reading which one of them may have changed can be told.
    int64_t arrivals = 0;
    // Unset if NVML has never told.
    std::optional<double> idle_bytes = {};
    // Why its slots are set aside, if they are.
    std::string complaint = {};
  };

  const Gpus& gpus_;
  const int slots_;
  const absl::Duration patience_;
  absl::Mutex mutex_;
  std::vector<Device> devices_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rankherd
