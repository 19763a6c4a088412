// DAPO's penalty for responses that come close to the limit on their length.
#pragma once

#include <algorithm>

#include "rankherd/v1/job.pb.h"

namespace rankherd {

// To be added to the reward. It falls from 0 to -overlong_penalty across the last overlong_buffer
// tokens.
inline double LengthPenalty(int length, const v1::JobSpec& job) {
  const int buffer = job.grpo().overlong_buffer();
  if (buffer == 0) return 0;
  const int excess = std::max(0, length - (job.rollout().max_new_tokens() - buffer));
  return -job.grpo().overlong_penalty() * excess / buffer;
}

}  // namespace rankherd
