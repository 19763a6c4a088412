// GpuLeakChecker sets a slot aside, so that no job is placed on it, while its GPU still holds the
// memory of a process that has exited.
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

// A GPU counts as free once its memory use is back near what it was before the process started.
// Slots map to GPUs round-robin, and slot -1 stands for a process that has no slot. This class is
// thread-safe.
class GpuLeakChecker {
 public:
  // The NVIDIA driver needs a moment to free a dead process's memory, so Vacate() waits up to
  // `timeout` for the memory before it sets the slot aside.
  GpuLeakChecker(const Gpus& gpus, int slots, absl::Duration timeout = absl::Seconds(3));

  // Records that a process is starting in the slot. This never waits for the GPU.
  void Occupy(int slot);
  // Records that the slot's process has been reaped. Blocks until the GPU's memory is free or the
  // slot has been set aside.
  void Vacate(int slot);
  // Returns slots to service if their GPU's memory has been freed, and measures the memory use of
  // idle GPUs. Call this periodically.
  void Recheck();

  // Calls `tell` for each slot whose state differs from `known`, and updates `known`. `known` maps
  // each slot to the reason why it is set aside, which is empty for a usable slot.
  void ReportChanges(std::map<int, std::string>& known,
                     absl::FunctionRef<void(const wire::SlotNews&)> tell);

 private:
  struct Device {
    int occupants = 0;
    // The number of processes ever started on this GPU. Recheck() compares it before and after a
    // reading, to discard a reading that a new process may have affected.
    int64_t arrivals = 0;
    // The memory in use when no worker is on the GPU. It is unset until NVML has reported it.
    std::optional<double> idle_bytes = {};
    // The reason why this GPU's slots are set aside, or empty if they are usable.
    std::string problem = {};
  };

  const Gpus& gpus_;
  const int slots_;
  const absl::Duration timeout_;
  absl::Mutex mutex_;
  std::vector<Device> devices_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rankherd
