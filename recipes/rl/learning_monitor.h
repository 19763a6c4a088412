// This file warns about a run that has no errors but is not learning anything.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "rankherd/training.h"
#include "recipes/rl/step.h"

namespace rankherd {

// If the step made no update, this sets `result.no_update` to the reason.
void ExplainLackOfUpdate(const Step& step, StepResult& result);

class LearningMonitor {
 public:
  // A symptom causes a warning, once, when it has lasted for this many consecutive steps.
  static constexpr int kSteps = 5;

  explicit LearningMonitor(const v1::JobSpec& spec) : spec_(spec) {}

  // Returns the warnings to show the user after this step.
  std::vector<std::string> Check(const Step& step, const Metrics& metrics);

 private:
  const v1::JobSpec& spec_;
  // For each symptom, the number of consecutive steps that have shown it. A count stays at kSteps
  // once it gets there, so that the warning is not repeated.
  std::array<int, 3> streaks_ = {};
  bool told_of_failures_ = false;
};

}  // namespace rankherd
