#include "agent/gpu_leak_checker.h"

#include "absl/time/clock.h"
#include "common/log.h"
#include "common/text.h"

namespace rankherd {
namespace {

// The growth in used GPU memory that does not count as a leak. It is smaller than a CUDA context,
// but covers the fluctuations of a desktop that runs on the same GPU.
constexpr double kToleratedBytes = 256 << 20;

// Returns why the GPU is not ready for a new process, or an empty string if it is ready. `reading`
// is nullopt if NVML could not query the GPU.
std::string GpuProblem(int gpu, const std::optional<v1::GpuLoad>& reading, double idle_bytes) {
  if (!reading) return absl::StrCat("GPU ", gpu, " no longer answers NVML");
  const double held = reading->memory_used_bytes() - idle_bytes;
  if (held <= kToleratedBytes) return "";
  return absl::StrCat("GPU ", gpu, " still holds ", Bytes(held), " after its process has ended");
}

}  // namespace

GpuLeakChecker::GpuLeakChecker(const Gpus& gpus, int slots, absl::Duration timeout)
    : gpus_(gpus), slots_(slots), timeout_(timeout), devices_(gpus.visible()) {
  Recheck();
}

void GpuLeakChecker::Occupy(int slot) {
  if (slot < 0 || gpus_.visible() == 0) return;
  const absl::MutexLock lock(mutex_);
  Device& device = devices_[slot % gpus_.visible()];
  ++device.occupants;
  ++device.arrivals;
}

void GpuLeakChecker::Vacate(int slot) {
  if (slot < 0 || gpus_.visible() == 0) return;
  const int gpu = slot % gpus_.visible();
  Device before;
  {
    const absl::MutexLock lock(mutex_);
    before = devices_[gpu];
    // The reading covers the whole GPU, not one process, so only the last process to leave a shared
    // GPU is checked.
    if (before.occupants > 1 || !before.idle_bytes) {
      --devices_[gpu].occupants;
      return;
    }
  }
  const absl::Time deadline = absl::Now() + timeout_;
  std::string problem;
  while (!(problem = GpuProblem(gpu, gpus_.Read(gpu), *before.idle_bytes)).empty() &&
         absl::Now() < deadline)
    absl::SleepFor(absl::Milliseconds(20));

  const absl::MutexLock lock(mutex_);
  Device& device = devices_[gpu];
  if (--device.occupants > 0 || problem.empty()) return;
  RH_LOG(kWarning, problem, ", so it is set aside");
  device.problem = problem;
}

void GpuLeakChecker::Recheck() {
  for (int gpu = 0; gpu < gpus_.visible(); ++gpu) {
    mutex_.lock();
    const Device before = devices_[gpu];
    mutex_.unlock();
    const std::optional<v1::GpuLoad> reading =
        before.occupants == 0 ? gpus_.Read(gpu) : std::nullopt;
    const absl::MutexLock lock(mutex_);
    Device& device = devices_[gpu];
    if (!reading || device.arrivals != before.arrivals) continue;
    if (!device.problem.empty()) {
      if (!GpuProblem(gpu, reading, device.idle_bytes.value_or(0)).empty()) continue;
      RH_LOG(kInfo, "GPU ", gpu, " is free again");
      device.problem.clear();
    }
    device.idle_bytes = reading->memory_used_bytes();
  }
}

void GpuLeakChecker::ReportChanges(std::map<int, std::string>& known,
                                   absl::FunctionRef<void(const wire::SlotNews&)> tell) {
  const absl::MutexLock lock(mutex_);
  for (int slot = 0; slot < slots_ && !devices_.empty(); ++slot) {
    const std::string& problem = devices_[slot % devices_.size()].problem;
    if (std::exchange(known[slot], problem) == problem) continue;
    wire::SlotNews news;
    news.set_slot(slot);
    news.set_set_aside(problem);
    tell(news);
  }
}

}  // namespace rankherd
