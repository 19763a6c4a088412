// This file uses NVML to find the GPUs that this node's workers can use, and to read their load.
#pragma once

#include <sched.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "rankherd/v1/status.pb.h"

namespace rankherd {

// Gpus queries the node's GPUs through NVML, which is loaded at run time and uses no device memory.
// It is thread-safe.
class Gpus {
 public:
  // Constructs an empty set of GPUs.
  Gpus() = default;

  // Returns the GPUs that CUDA_VISIBLE_DEVICES selects, in that variable's order. The result is
  // empty if the NVML library cannot be loaded.
  static Gpus Find(const char* library = "libnvidia-ml.so.1");

  int visible() const { return static_cast<int>(devices_.size()); }
  int installed() const { return installed_; }
  const std::string& driver_version() const { return driver_version_; }

  // Returns the GPU's load, or nullopt if NVML does not report it. The call can block for as long
  // as the GPU is faulty.
  std::optional<v1::GpuLoad> Read(int index) const;

  // Returns the CPUs of the GPU's NUMA node, or an empty set if NVML does not report them.
  cpu_set_t CpusNear(int index) const;

 private:
  struct Nvml;

  std::shared_ptr<const Nvml> nvml_;
  // The NVML handle of each visible GPU. A handle is null if NVML does not know the GPU.
  std::vector<void*> devices_;
  int installed_ = 0;
  std::string driver_version_;
};

// Returns the number of visible GPUs, or 0 in a build without CUDA.
int CountGpus();

// Returns the UUIDs of the GPUs that CUDA would expose with CUDA_VISIBLE_DEVICES set to
// `visible_devices`. `installed` lists the UUIDs of all GPUs in PCI bus order.
std::vector<std::string> VisibleGpus(const std::vector<std::string>& installed,
                                     const std::optional<std::string>& visible_devices);

}  // namespace rankherd
