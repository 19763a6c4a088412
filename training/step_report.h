// This file fills in the StepReport that the terminal and the dashboard show for each step.
#pragma once

#include <string_view>

#include "absl/time/time.h"
#include "rankherd/run.h"

namespace rankherd {

using Figures = google::protobuf::RepeatedPtrField<v1::StepReport::Figure>;

void AddFigure(Figures& figures, std::string_view name, double value);

// Adds the first few numeric entries of `metrics` to the report, as figures and as curves.
void ShowFirstMetrics(const Metrics& metrics, v1::StepReport& report);

class EtaEstimator {
 public:
  // Sets the report's step, its total steps and its estimate of the time left. `taken` is the
  // duration of the step that has just finished.
  void Stamp(int step, int total_steps, absl::Duration taken, v1::StepReport& report);

 private:
  double seconds_ = 0;
};

}  // namespace rankherd
