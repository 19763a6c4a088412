// How busy this machine's cores, memory and GPUs are.
#pragma once

#include <string_view>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "agent/gpus.h"
#include "agent/slot_guard.h"

namespace rankherd {

struct CpuTime {
  double busy = 0;
  double total = 0;
};

// From /proc/stat.
CpuTime ParseCpuTime(std::string_view stat);
// From /proc/meminfo. Caches that the kernel would give up count as free.
void ParseMemory(std::string_view meminfo, v1::NodeLoad& load);

// Adds a GPU to those of the node, and to their total.
void AddGpu(const v1::GpuLoad& gpu, wire::Load& load);

// Reads once a second, and has the guard recheck its slots. It has a thread of its own, since a
// broken GPU can block NVML, and that must not stop the node's heartbeat.
class LoadMonitor {
 public:
  LoadMonitor(const Gpus& gpus, int cores, SlotGuard& guard);
  ~LoadMonitor() { stopping_.Notify(); }

  // Thread-safe.
  wire::Load Latest();

 private:
  void Sample();

  const Gpus& gpus_;
  const int cores_;
  CpuTime cpu_time_;
  absl::Mutex mutex_;
  wire::Load latest_ ABSL_GUARDED_BY(mutex_);
  absl::Notification stopping_;
  std::jthread thread_;
};

}  // namespace rankherd
