#include "agent/slot_guard.h"

#include "absl/time/clock.h"
#include "common/log.h"
#include "common/text.h"

namespace rankherd {
namespace {

// Less than a CUDA context takes, and room for the swings of a desktop on the same GPU.
constexpr double kToleratedBytes = 256 << 20;

// `reading` is empty if the GPU does not answer.
std::string ComplaintOf(int gpu, const std::optional<v1::GpuLoad>& reading, double idle_bytes) {
  if (!reading) return absl::StrCat("GPU ", gpu, " no longer answers NVML");
  const double held = reading->memory_used_bytes() - idle_bytes;
  if (held <= kToleratedBytes) return "";
  return absl::StrCat("GPU ", gpu, " still holds ", Bytes(held), " after its process has ended");
}

}  // namespace

SlotGuard::SlotGuard(const Gpus& gpus, int slots, absl::Duration patience)
    : gpus_(gpus), slots_(slots), patience_(patience), devices_(gpus.visible()) {
  Recheck();
}

void SlotGuard::Occupy(int slot) {
  if (slot < 0 || gpus_.visible() == 0) return;
  const absl::MutexLock lock(mutex_);
  Device& device = devices_[slot % gpus_.visible()];
  ++device.occupants;
  ++device.arrivals;
}

void SlotGuard::Vacate(int slot) {
  if (slot < 0 || gpus_.visible() == 0) return;
  const int gpu = slot % gpus_.visible();
  Device before;
  {
    const absl::MutexLock lock(mutex_);
    before = devices_[gpu];
    // What a GPU holds cannot be told apart by process, so its last occupant answers for all.
    if (before.occupants > 1 || !before.idle_bytes) {
      --devices_[gpu].occupants;
      return;
    }
  }
  const absl::Time deadline = absl::Now() + patience_;
  std::string complaint;
  while (!(complaint = ComplaintOf(gpu, gpus_.Read(gpu), *before.idle_bytes)).empty() &&
         absl::Now() < deadline)
    absl::SleepFor(absl::Milliseconds(20));

  const absl::MutexLock lock(mutex_);
  Device& device = devices_[gpu];
  if (--device.occupants > 0 || complaint.empty()) return;
  RH_LOG(kWarning, complaint, ", so it is set aside");
  device.complaint = complaint;
}

void SlotGuard::Recheck() {
  for (int gpu = 0; gpu < gpus_.visible(); ++gpu) {
    mutex_.lock();
    const Device before = devices_[gpu];
    mutex_.unlock();
    const std::optional<v1::GpuLoad> reading =
        before.occupants == 0 ? gpus_.Read(gpu) : std::nullopt;
    const absl::MutexLock lock(mutex_);
    Device& device = devices_[gpu];
    if (!reading || device.arrivals != before.arrivals) continue;
    if (!device.complaint.empty()) {
      if (!ComplaintOf(gpu, reading, device.idle_bytes.value_or(0)).empty()) continue;
      RH_LOG(kInfo, "GPU ", gpu, " is free again");
      device.complaint.clear();
    }
    device.idle_bytes = reading->memory_used_bytes();
  }
}

void SlotGuard::TellNews(std::map<int, std::string>& known,
                         absl::FunctionRef<void(const wire::SlotNews&)> tell) {
  const absl::MutexLock lock(mutex_);
  for (int slot = 0; slot < slots_ && !devices_.empty(); ++slot) {
    const std::string& complaint = devices_[slot % devices_.size()].complaint;
    if (std::exchange(known[slot], complaint) == complaint) continue;
    wire::SlotNews news;
    news.set_slot(slot);
    news.set_set_aside(complaint);
    tell(news);
  }
}

}  // namespace rankherd
