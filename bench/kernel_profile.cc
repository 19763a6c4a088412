#include "bench/kernel_profile.h"

#include <torch/csrc/autograd/profiler_kineto.h>

#include <algorithm>
#include <map>
#include <set>
#include <string>

namespace rankherd {

nlohmann::json ProfileKernels(at::Device device, absl::FunctionRef<void()> work) {
  namespace profiler = torch::autograd::profiler;
  const profiler::ProfilerConfig config(profiler::ProfilerState::KINETO);
  std::set activities = {profiler::ActivityType::CPU};
  if (device.is_cuda()) activities.insert(profiler::ActivityType::CUDA);
  profiler::prepareProfiler(config, activities);
  profiler::enableProfiler(config, activities);
  work();
  at::zeros({}, device).item();  // This waits for the device.
  const std::unique_ptr<profiler::ProfilerResult> result = profiler::disableProfiler();

  const auto is_kernel = [](const profiler::KinetoEvent& event) {
    return event.deviceType() == at::kCUDA;
  };
  const bool on_device = std::ranges::any_of(result->events(), is_kernel);
  std::map<std::string, std::pair<int64_t, double>> totals;
  for (const profiler::KinetoEvent& event : result->events()) {
    if (is_kernel(event) != on_device) continue;
    auto& [calls, seconds] = totals[event.name()];
    ++calls;
    seconds += 1e-9 * static_cast<double>(event.durationNs());
  }
  nlohmann::json profile = {{"on_device", on_device}};
  for (const auto& [name, total] : totals)
    profile["kernels"].push_back(
        {{"name", name}, {"calls", total.first}, {"seconds", total.second}});
  return profile;
}

}  // namespace rankherd
