// The actor that calls.py times.
#pragma once

#include "google/protobuf/wrappers.pb.h"
#include "rankherd/method.h"

namespace rankherd {

struct Echo {
  static constexpr std::string_view kType = "echo";
  using Number = google::protobuf::Int64Value;
  using Config = Number;

  static constexpr Method<Echo, Number, Number> kEcho{"echo"};
};

}  // namespace rankherd
