// This file declares the interface of the doctor actor, for its callers and its implementation.
#pragma once

#include <string_view>

#include "rankherd/method.h"
#include "rankherd/wire/actor.pb.h"
#include "rankherd/wire/doctor.pb.h"

namespace rankherd::builtin {

// `rankherd doctor` runs one of these actors in each slot, to test that slot's device and network.
struct Doctor {
  static constexpr std::string_view kType = "examiner";
  // The name of the collective group that contains all doctor actors.
  static constexpr std::string_view kGroup = "doctor";
  using Config = wire::Nothing;

  static constexpr Method<Doctor, wire::Nothing, wire::DeviceSurvey> kSurvey{"survey"};
  static constexpr Method<Doctor, wire::Nothing, wire::StepComparison> kCompareStep{"step"};
  // Runs and times a trial all-reduce. It must be called on all ranks together.
  static constexpr Method<Doctor, wire::Nothing, wire::AllReduceTrial> kAllReduce{"all_reduce"};
};

}  // namespace rankherd::builtin
