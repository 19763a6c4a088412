// When a job with a time limit has to stop, so that it is saved before that.
#pragma once

#include <algorithm>

#include "absl/time/time.h"

namespace rankherd {

// Whether there is no time for another step and a save. Until a save has been timed, it is given a
// tenth of the limit, and at most five minutes.
inline bool OutOfTime(absl::Duration limit, absl::Duration elapsed, absl::Duration longest_step,
                      absl::Duration longest_save) {
  const absl::Duration for_saving = longest_save > absl::ZeroDuration()
                                        ? 2 * longest_save
                                        : std::min(limit / 10, absl::Minutes(5));
  return elapsed + 1.2 * longest_step + for_saving + absl::Seconds(1) >= limit;
}

}  // namespace rankherd
