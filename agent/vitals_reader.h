// Turns a process's shared page into messages, and times how long it has stood still.
#pragma once

#include <cstdint>
#include <memory>

#include "agent/kernel_view.h"
#include "common/observer_clock.h"
#include "rankherd/wire/vitals.pb.h"
#include "runtime/vitals_page.h"

namespace rankherd {

// Not thread-safe. The page may hold anything, as a process can overwrite it by mistake.
class VitalsReader {
 public:
  VitalsReader(std::shared_ptr<const VitalsPage> page, absl::Time now)
      : page_(std::move(page)), clock_(now) {}

  // The times are right only if it is called more often than ObserverClock::kLongestStep.
  wire::Vitals Read(const KernelState& kernel, absl::Time now);

  // Adds the recent collectives to findings that have their vitals.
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
