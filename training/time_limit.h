// This file decides when a job with a time limit must stop, so that it can save before the limit.
#pragma once

#include <algorithm>

#include "absl/time/time.h"

namespace rankherd {

// Returns whether too little time is left for another step and a save. Until a save has been timed,
// a save is assumed to take a tenth of `limit` or five minutes, whichever is less.
inline bool OutOfTime(absl::Duration limit, absl::Duration elapsed, absl::Duration longest_step,
                      absl::Duration longest_save) {
  const absl::Duration for_saving = longest_save > absl::ZeroDuration()
                                        ? 2 * longest_save
                                        : std::min(limit / 10, absl::Minutes(5));
  return elapsed + 1.2 * longest_step + for_saving + absl::Seconds(1) >= limit;
}

}  // namespace rankherd
