#include "agent/gpus.h"

#include <dlfcn.h>

#include <cstdlib>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"

namespace rankherd {
namespace {

int CountInstalledGpus() {
  void* nvml = dlopen("libnvidia-ml.so.1", RTLD_NOW);
  if (nvml == nullptr) return 0;
  auto* init = reinterpret_cast<int (*)()>(dlsym(nvml, "nvmlInit_v2"));
  auto* get_count = reinterpret_cast<int (*)(unsigned*)>(dlsym(nvml, "nvmlDeviceGetCount_v2"));
  auto* shutdown = reinterpret_cast<int (*)()>(dlsym(nvml, "nvmlShutdown"));
  if (init == nullptr || get_count == nullptr || shutdown == nullptr || init() != 0) return 0;
  unsigned count = 0;
  if (get_count(&count) != 0) count = 0;
  shutdown();
  return static_cast<int>(count);
}

}  // namespace

int CountVisibleGpus(int installed, const std::optional<std::string>& visible_devices) {
  if (!visible_devices || installed == 0) return installed;
  int count = 0;
  // CUDA stops reading at the first entry that names no device.
  for (const std::string_view entry : absl::StrSplit(*visible_devices, ',')) {
    int index = 0;
    const bool is_index = absl::SimpleAtoi(entry, &index) && index >= 0 && index < installed;
    if (!is_index && !entry.starts_with("GPU-") && !entry.starts_with("MIG-")) break;
    ++count;
  }
  return count;
}

int CountGpus() {
  if (RANKHERD_WITH_CUDA == 0) return 0;
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");  // Empty hides every GPU.
  return CountVisibleGpus(CountInstalledGpus(),
                          visible == nullptr ? std::nullopt : std::optional<std::string>(visible));
}

}  // namespace rankherd
