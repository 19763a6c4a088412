// VitalsReader converts the shared-memory page in which a process publishes its state to
// wire::Vitals, and measures how long the process has gone without progress or a heartbeat.
#pragma once

#include <cstdint>
#include <memory>

#include "common/observer_clock.h"
#include "common/os/kernel_view.h"
#include "rankherd/wire/vitals.pb.h"
#include "runtime/vitals_page.h"

namespace rankherd {

// This class is not thread-safe. It does not trust the page's contents, because a bug in the
// process can overwrite them.
class VitalsReader {
 public:
  VitalsReader(std::shared_ptr<const VitalsPage> page, absl::Time now)
      : page_(std::move(page)), clock_(now) {}

  // Returns the process's current vitals. The durations in them are accurate only if calls are less
  // than ObserverClock::kLongestStep apart.
  wire::Vitals Read(const KernelState& kernel, absl::Time now);

  // Adds the process's ring buffer of recent collectives (its flight recorder) to `findings`, whose
  // vitals must already be set.
  void AddRing(wire::ProcessFindings& findings) const;

 private:
  const std::shared_ptr<const VitalsPage> page_;
  ObserverClock clock_;
  int64_t serial_ = 0;
  uint64_t heartbeats_ = 0;
  uint64_t progress_ = 0;
  bool was_stopped_ = false;
  absl::Duration still_;
  absl::Duration silent_;
  absl::Duration stopped_;
  absl::Duration running_;
};

}  // namespace rankherd
