// This file measures the utilization of this machine's cores, memory and GPUs.
#pragma once

#include <string_view>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "agent/gpu_leak_checker.h"
#include "agent/gpus.h"

namespace rankherd {

struct CpuTime {
  double busy = 0;
  double total = 0;
};

// Returns the machine's cumulative CPU time, in ticks, from the contents of /proc/stat.
CpuTime ParseCpuTime(std::string_view stat);
// Sets the memory fields of `load` from the contents of /proc/meminfo. Caches that the kernel can
// reclaim count as free memory.
void ParseMemory(std::string_view meminfo, v1::NodeLoad& load);

// Appends `gpu` to the list of GPUs in `load`, and updates the totals over all GPUs.
void AddGpu(const v1::GpuLoad& gpu, wire::Load& load);

// LoadMonitor samples the node's load once a second, and then calls GpuLeakChecker::Recheck(). It
// has its own thread, because NVML can block on a faulty GPU and that must not stop the node's
// heartbeat.
class LoadMonitor {
 public:
  LoadMonitor(const Gpus& gpus, int cores, GpuLeakChecker& slots);
  ~LoadMonitor() { stopping_.Notify(); }

  // Returns the most recent sample. This method is thread-safe.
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
