// The GPUs that this node's workers can use, as NVML sees them.
#pragma once

#include <sched.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "rankherd/v1/status.pb.h"

namespace rankherd {

// NVML is loaded at run time, and takes no device memory. Thread-safe.
class Gpus {
 public:
  // None.
  Gpus() = default;

  // Those of CUDA_VISIBLE_DEVICES, in its order. None if the library is not there.
  static Gpus Find(const char* library = "libnvidia-ml.so.1");

  int visible() const { return static_cast<int>(devices_.size()); }
  int installed() const { return installed_; }
  const std::string& driver_version() const { return driver_version_; }

  // Nothing if NVML does not tell. It may block for as long as the device is out of order.
  std::optional<v1::GpuLoad> Read(int index) const;

  // The CPUs of the GPU's NUMA node. It is empty if NVML does not tell.
  cpu_set_t CpusNear(int index) const;

 private:
  struct Nvml;

  std::shared_ptr<const Nvml> nvml_;
  // NVML's handles. Null for one that it does not know.
  std::vector<void*> devices_;
  int installed_ = 0;
  std::string driver_version_;
};

// 0 in a build without CUDA.
int CountGpus();

// The GPUs that CUDA shows under this value of CUDA_VISIBLE_DEVICES, each by its UUID. `installed`
// are in the order of the PCI bus.
std::vector<std::string> VisibleGpus(const std::vector<std::string>& installed,
                                     const std::optional<std::string>& visible_devices);

}  // namespace rankherd
