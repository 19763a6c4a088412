// This file implements DAPO's soft overlong penalty for responses that come close to the length
// limit.
#pragma once

#include <algorithm>

#include "rankherd/v1/job.pb.h"

namespace rankherd {

// Returns the penalty to add to the reward of a response of `length` tokens. It falls linearly from
// 0 to -overlong_penalty over the last overlong_buffer tokens before rollout.max_new_tokens.
inline double LengthPenalty(int length, const v1::JobSpec& job) {
  const int buffer = job.grpo().overlong_buffer();
  if (buffer == 0) return 0;
  const int excess = std::max(0, length - (job.rollout().max_new_tokens() - buffer));
  return -job.grpo().overlong_penalty() * excess / buffer;
}

}  // namespace rankherd
