// Warnings for a run that looks fine and learns nothing.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "rankherd/training.h"
#include "recipes/grpo/step.h"

namespace rankherd {

// Says in `result` why the step has made no update, if it has made none.
void ExplainLackOfUpdate(const Step& step, StepResult& result);

class LearningMonitor {
 public:
  // A symptom draws one warning when it has lasted so many steps.
  static constexpr int kSteps = 5;

  explicit LearningMonitor(const v1::JobSpec& spec) : spec_(spec) {}

  // What to tell the user after this step.
  std::vector<std::string> Check(const Step& step, const Metrics& metrics);

 private:
  const v1::JobSpec& spec_;
  // Each stays at kSteps once it has got there.
  std::array<int, 3> streaks_ = {};
  bool told_of_failures_ = false;
};

}  // namespace rankherd
