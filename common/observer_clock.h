// A clock that stands still while its owner is not running.
#pragma once

#include <algorithm>

#include "absl/time/time.h"

namespace rankherd {

// Suspending a whole job takes a signal to each process, and they do not all arrive at once. Only
// one that stays stopped this long while others run is frozen.
inline constexpr absl::Duration kStoppedGrace = absl::Seconds(3);

// A wait that is allowed far longer is named once it has not advanced for this long.
inline constexpr absl::Duration kLongWait = absl::Seconds(20);

// A process without a heartbeat for this long is not running.
inline constexpr absl::Duration kSilentAfter = absl::Seconds(1);

// Whoever was suspended, or starved of a core, cannot tell what the others did meanwhile, so that
// time must count toward no deadline. This also absorbs jumps of the wall clock.
class ObserverClock {
 public:
  // The owner must look at the clock more often than this.
  static constexpr absl::Duration kLongestStep = absl::Milliseconds(500);

  ObserverClock() = default;
  explicit ObserverClock(absl::Time wall) : wall_(wall) {}

  // Returns the time that has passed on this clock.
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
