// This file converts between Abseil's times and protobuf's timestamps, to the millisecond.
#pragma once

#include "absl/time/time.h"
#include "google/protobuf/util/time_util.h"

namespace rankherd {

inline google::protobuf::Timestamp StampOf(absl::Time wall) {
  return google::protobuf::util::TimeUtil::MillisecondsToTimestamp(absl::ToUnixMillis(wall));
}

inline absl::Time TimeOf(const google::protobuf::Timestamp& stamp) {
  return absl::FromUnixMillis(google::protobuf::util::TimeUtil::TimestampToMilliseconds(stamp));
}

}  // namespace rankherd
