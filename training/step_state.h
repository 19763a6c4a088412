// What the roles and the training loop share about the step under way.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "rankherd/run.h"
#include "runtime/drill.h"
#include "runtime/trace.h"

namespace rankherd {

class StepState {
 public:
  StepState(Job& job, Drills drills, int total_steps)
      : job_(job), drills_(std::move(drills)), total_steps_(total_steps) {}

  void Begin(int step);
  // Returns the step's `timing_s/...` and `perf/...memory...`, and draws its timeline.
  Metrics End(v1::StepReport& report);
  // What follows is a validation after that step.
  void Revisit(int step) { number_ = step; }

  int number() const { return number_; }
  int total_steps() const { return total_steps_; }
  bool under_way() const { return under_way_; }
  absl::Duration elapsed() const;

  void EnterPhase(std::string_view name, std::string_view timing);
  // The most of any rank counts. "held" is what a policy rank keeps between phases.
  void NoteMemory(const std::string& name, int64_t bytes);

  // A drill waits for its role's first call in a step, from its own step on.
  Drills DrillsFor(std::string_view role) const;
  Drills TakeDrills(std::string_view role);

 private:
  void EndPhase();

  Job& job_;
  const Drills drills_;
  const int total_steps_;
  std::vector<wire::Drill> armed_;

  int number_ = 0;
  bool under_way_ = false;
  absl::Time start_;
  // Of the last span of the timeline, if that is still open.
  std::optional<std::string> timing_;
  std::optional<TraceSpan> traced_;
  std::vector<v1::StepReport::Span> timeline_;
  std::map<std::string, double> seconds_;
  std::map<std::string, int64_t> memory_bytes_;
};

}  // namespace rankherd
