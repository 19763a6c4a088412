// This file defines a clock for timeouts that pauses while its owner is not running, and the
// thresholds with which one process judges whether another is stalled.
#pragma once

#include <algorithm>

#include "absl/time/time.h"

namespace rankherd {

// A process counts as frozen only if it stays stopped for this long while others run. The grace
// period is needed because a job is suspended by one signal per process, and the signals do not all
// arrive at once.
inline constexpr absl::Duration kStoppedGrace = absl::Seconds(3);

// A wait that has a long timeout, such as file I/O, is shown to the user once it has made no
// progress for this long.
inline constexpr absl::Duration kLongWait = absl::Seconds(20);

// A process that has had no heartbeat for this long is considered not to be running.
inline constexpr absl::Duration kSilentAfter = absl::Seconds(1);

// An ObserverClock advances by at most kLongestStep between two readings. A process that was
// suspended or starved of CPU cannot tell what other processes did in the meantime, so that time
// must not count toward a timeout. The cap also absorbs jumps of the wall clock.
class ObserverClock {
 public:
  // The owner must call Advance() more often than this, or the clock runs slow.
  static constexpr absl::Duration kLongestStep = absl::Milliseconds(500);

  ObserverClock() = default;
  explicit ObserverClock(absl::Time wall) : wall_(wall) {}

  // Advances the clock, given the current wall time, and returns by how much it advanced.
  absl::Duration Advance(absl::Time wall) {
    const absl::Duration step = std::clamp(wall - wall_, absl::ZeroDuration(), kLongestStep);
    wall_ = wall;
    now_ += step;
    return step;
  }

  absl::Time now() const { return now_; }

 private:
  absl::Time wall_;
  absl::Time now_;
};

}  // namespace rankherd
