// What the terminal and the dashboard are told of each step.
#pragma once

#include "absl/status/statusor.h"
#include "driver/step.h"
#include "nlohmann/json.hpp"
#include "rankherd/v1/progress.pb.h"

namespace rankherd {

class Reporter {
 public:
  Reporter(JobInputs& inputs, int total_steps) : inputs_(inputs), total_steps_(total_steps) {}

  absl::StatusOr<v1::StepReport> Report(const Step& step, const nlohmann::ordered_json& metrics);

 private:
  absl::Status AddSamples(const Step& step, v1::StepReport& report);

  JobInputs& inputs_;
  const int total_steps_;
  double pace_ = 0;
  absl::Time sampled_at_ = absl::InfinitePast();
};

}  // namespace rankherd
