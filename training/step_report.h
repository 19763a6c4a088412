// Completes what the terminal and the dashboard are told of each step.
#pragma once

#include <string_view>

#include "absl/time/time.h"
#include "rankherd/run.h"

namespace rankherd {

using Figures = google::protobuf::RepeatedPtrField<v1::StepReport::Figure>;

void AddFigure(Figures& figures, std::string_view name, double value);

// Makes figures and curves of the first numbers in `metrics`.
void ShowFirstMetrics(const Metrics& metrics, v1::StepReport& report);

class Pace {
 public:
  // Sets the report's steps, and the time that is left after a step that has taken so long.
  void Stamp(int step, int total_steps, absl::Duration taken, v1::StepReport& report);

 private:
  double seconds_ = 0;
};

}  // namespace rankherd
