#include "agent/load_monitor.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "common/file.h"

namespace rankherd {
namespace {

// Returns the numbers on the first line of `text` that starts with `name`.
std::vector<double> NumbersAfter(std::string_view text, std::string_view name) {
  std::vector<double> numbers;
  for (const std::string_view line : absl::StrSplit(text, '\n')) {
    if (!line.starts_with(name)) continue;
    for (const std::string_view word : absl::StrSplit(line, ' ')) {
      if (double number = 0; absl::SimpleAtod(word, &number)) numbers.push_back(number);
    }
    break;
  }
  return numbers;
}

}  // namespace

CpuTime ParseCpuTime(std::string_view stat) {
  // The columns are user, nice, system, idle, iowait, irq, softirq and steal. The guest columns
  // after them are dropped, because user and nice already include guest time.
  std::vector<double> ticks = NumbersAfter(stat, "cpu ");
  ticks.resize(8);
  CpuTime time;
  for (const double count : ticks) time.total += count;
  time.busy = time.total - ticks[3] - ticks[4];
  return time;
}

void ParseMemory(std::string_view meminfo, v1::NodeLoad& load) {
  const auto bytes = [&](std::string_view name) {
    const std::vector<double> kibibytes = NumbersAfter(meminfo, name);
    return kibibytes.empty() ? 0 : kibibytes.front() * 1024;
  };
  load.set_memory_bytes(bytes("MemTotal:"));
  load.set_memory_used_bytes(load.memory_bytes() - bytes("MemAvailable:"));
}

void AddGpu(const v1::GpuLoad& gpu, wire::Load& load) {
  v1::GpuLoad& all = *load.mutable_node()->mutable_gpus();
  if (std::ranges::count(load.each_gpu(), gpu.name(), &v1::GpuLoad::name) == 0 &&
      !gpu.name().empty())
    absl::StrAppend(all.mutable_name(), all.name().empty() ? "" : " and ", gpu.name());
  *load.add_each_gpu() = gpu;
  all.set_utilization(std::lerp(all.utilization(), gpu.utilization(), 1.0 / load.each_gpu_size()));
  all.set_memory_used_bytes(all.memory_used_bytes() + gpu.memory_used_bytes());
  all.set_memory_bytes(all.memory_bytes() + gpu.memory_bytes());
}

LoadMonitor::LoadMonitor(const Gpus& gpus, int cores, GpuLeakChecker& slots)
    : gpus_(gpus), cores_(cores) {
  Sample();
  thread_ = std::jthread([this, &slots] {
    while (!stopping_.WaitForNotificationWithTimeout(absl::Seconds(1))) {
      Sample();
      slots.Recheck();
    }
  });
}

wire::Load LoadMonitor::Latest() {
  const absl::MutexLock lock(mutex_);
  return latest_;
}

void LoadMonitor::Sample() {
  wire::Load sample;
  v1::NodeLoad& load = *sample.mutable_node();
  load.set_cores(cores_);
  const CpuTime before =
      std::exchange(cpu_time_, ParseCpuTime(ReadFile("/proc/stat", 16 << 20).value_or("")));
  const double share =
      (cpu_time_.busy - before.busy) / std::max(cpu_time_.total - before.total, 1.0);
  load.set_cpu_utilization(std::round(std::clamp(share, 0.0, 1.0) * 1000) / 1000);
  ParseMemory(ReadFile("/proc/meminfo", 1 << 20).value_or(""), load);
  for (int gpu = 0; gpu < gpus_.visible(); ++gpu)
    AddGpu(gpus_.Read(gpu).value_or(v1::GpuLoad()), sample);
  const absl::MutexLock lock(mutex_);
  latest_ = std::move(sample);
}

}  // namespace rankherd
