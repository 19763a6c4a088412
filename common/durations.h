// This file converts protobuf durations, such as those of a job file, to Abseil durations.
#pragma once

#include "absl/time/time.h"
#include "google/protobuf/duration.pb.h"

namespace rankherd {

inline absl::Duration DurationOf(const google::protobuf::Duration& duration) {
  return absl::Seconds(duration.seconds()) + absl::Nanoseconds(duration.nanos());
}

}  // namespace rankherd
