// The contract of the actor that `rankherd doctor` runs, which its callers and its implementation
// share.
#pragma once

#include <string_view>

#include "rankherd/method.h"
#include "rankherd/wire/actor.pb.h"
#include "rankherd/wire/doctor.pb.h"

namespace rankherd::builtin {

// What `rankherd doctor` runs in each slot.
struct Doctor {
  static constexpr std::string_view kType = "examiner";
  // Of all doctors.
  static constexpr std::string_view kGroup = "doctor";
  using Config = wire::Nothing;

  static constexpr Method<Doctor, wire::Nothing, wire::DeviceSurvey> kSurvey{"survey"};
  static constexpr Method<Doctor, wire::Nothing, wire::StepComparison> kCompareStep{"step"};
  // For all ranks together.
  static constexpr Method<Doctor, wire::Nothing, wire::AllReduceTrial> kAllReduce{"all_reduce"};
};

}  // namespace rankherd::builtin
