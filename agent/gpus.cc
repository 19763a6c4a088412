#include "agent/gpus.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "common/text.h"

namespace rankherd {

// Nvml wraps the few functions of nvml.h that are needed. NVML functions return 0 on success.
struct Gpus::Nvml {
  struct Memory {
    unsigned long long total, free, used;
  };
  struct Utilization {
    unsigned gpu_percent, memory_percent;
  };

  template <class... Arguments>
  bool Call(const char* name, Arguments... arguments) const {
    auto* function = reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name));
    return function != nullptr && function(arguments...) == 0;
  }

  template <class... Arguments>
  std::string Text(const char* name, Arguments... arguments) const {
    std::array<char, 128> text{};
    return Call(name, arguments..., text.data(), unsigned{text.size() - 1}) ? ValidUtf8(text.data())
                                                                            : "";
  }

  void* library = nullptr;
};

Gpus Gpus::Find(const char* library) {
  const auto nvml = std::make_shared<Nvml>();
  nvml->library = dlopen(library, RTLD_NOW);
  unsigned count = 0;
  if (nvml->library == nullptr || !nvml->Call("nvmlInit_v2") ||
      !nvml->Call("nvmlDeviceGetCount_v2", &count))
    return {};
  std::vector<std::string> uuids(count);
  for (unsigned index = 0; index < count; ++index) {
    void* device = nullptr;
    if (nvml->Call("nvmlDeviceGetHandleByIndex_v2", index, &device))
      uuids[index] = nvml->Text("nvmlDeviceGetUUID", device);
  }
  Gpus gpus;
  gpus.nvml_ = nvml;
  gpus.installed_ = static_cast<int>(count);
  gpus.driver_version_ = nvml->Text("nvmlSystemGetDriverVersion");
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");  // An empty value hides all GPUs.
  for (const std::string& uuid : VisibleGpus(
           uuids, visible == nullptr ? std::nullopt : std::optional<std::string>(visible))) {
    void* device = nullptr;
    gpus.devices_.push_back(
        nvml->Call("nvmlDeviceGetHandleByUUID", uuid.c_str(), &device) ? device : nullptr);
  }
  return gpus;
}

std::optional<v1::GpuLoad> Gpus::Read(int index) const {
  void* const device = devices_.at(index);
  Nvml::Memory memory = {};
  if (device == nullptr || !nvml_->Call("nvmlDeviceGetMemoryInfo", device, &memory))
    return std::nullopt;
  v1::GpuLoad gpu;
  gpu.set_name(nvml_->Text("nvmlDeviceGetName", device));
  gpu.set_memory_bytes(static_cast<double>(memory.total));
  gpu.set_memory_used_bytes(static_cast<double>(memory.used));
  // A MIG instance does not report its utilization.
  if (Nvml::Utilization busy = {}; nvml_->Call("nvmlDeviceGetUtilizationRates", device, &busy))
    gpu.set_utilization(busy.gpu_percent / 100.0);
  return gpu;
}

cpu_set_t Gpus::CpusNear(int index) const {
  // NVML's CPU mask is an array of unsigned long, which is also the layout of cpu_set_t.
  cpu_set_t cpus = {};
  if (void* const device = devices_.at(index))
    nvml_->Call("nvmlDeviceGetCpuAffinity", device, unsigned{sizeof cpus / sizeof(long)}, &cpus);
  return cpus;
}

int CountGpus() { return RANKHERD_WITH_CUDA != 0 ? Gpus::Find().visible() : 0; }

std::vector<std::string> VisibleGpus(const std::vector<std::string>& installed,
                                     const std::optional<std::string>& visible_devices) {
  if (!visible_devices || installed.empty()) return installed;
  std::vector<std::string> visible;
  // CUDA stops reading at the first entry that names no device.
  for (const std::string_view entry : absl::StrSplit(*visible_devices, ',')) {
    const auto is_named = [&](const std::string& uuid) {
      return entry.starts_with("GPU-") && uuid.starts_with(entry);
    };
    if (size_t index = 0; absl::SimpleAtoi(entry, &index) && index < installed.size()) {
      visible.push_back(installed[index]);
    } else if (std::ranges::count_if(installed, is_named) == 1) {
      visible.push_back(*std::ranges::find_if(installed, is_named));
    } else if (entry.starts_with("MIG-")) {
      visible.emplace_back(entry);
    } else {
      break;
    }
  }
  return visible;
}

}  // namespace rankherd
