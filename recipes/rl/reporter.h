// Reporter builds the StepReport that the terminal and the dashboard show for each step.
#pragma once

#include "recipes/rl/step.h"

namespace rankherd {

class Reporter {
 public:
  explicit Reporter(Training& training) : training_(training) {}

  absl::StatusOr<v1::StepReport> Report(const Step& step, const Metrics& metrics);

 private:
  absl::Status AddSamples(const Step& step, v1::StepReport& report);

  Training& training_;
  absl::Time sampled_at_ = absl::InfinitePast();
};

}  // namespace rankherd
