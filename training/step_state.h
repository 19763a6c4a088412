// StepState holds what the roles and the training loop share about the current step: its number,
// phase timings, peak memory and pending drills.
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

// The name of the timing metric for the time that a step waits for the snapshot of the one before.
inline constexpr const char* kSnapshotTiming = "snapshot";

class StepState {
 public:
  StepState(Job& job, Drills drills, int total_steps)
      : job_(job), drills_(std::move(drills)), total_steps_(total_steps) {}

  void Begin(int step);
  // Ends the step, and adds its timeline of phases to `report`. Returns the step's timing and
  // memory metrics (`timing_s/...` and `perf/...`).
  Metrics End(v1::StepReport& report);
  // Sets the step number without beginning a step, so that a validation after `step` can run.
  void SetNumber(int step) { number_ = step; }

  int number() const { return number_; }
  int total_steps() const { return total_steps_; }
  bool under_way() const { return under_way_; }
  absl::Duration elapsed() const;

  void EnterPhase(std::string_view name, std::string_view timing);
  // Adds to a timing metric that belongs to no phase.
  void AddSeconds(const std::string& timing, double seconds) { seconds_[timing] += seconds; }
  // Records `bytes` under `name`. The step's metric is the maximum over all calls, and so over all
  // ranks. The name "held" is for the memory that a policy rank keeps between phases.
  void RecordPeakMemory(const std::string& name, int64_t bytes);

  // Both methods return the drills (injected faults) that are due for `role`, and TakeDrills() also
  // removes them. A drill is due from its own step until its role is next called within a step.
  Drills DrillsFor(std::string_view role) const;
  Drills TakeDrills(std::string_view role);
  bool has_drills() const { return !armed_.empty(); }

 private:
  void EndPhase();

  Job& job_;
  const Drills drills_;
  const int total_steps_;
  std::vector<wire::Drill> armed_;

  int number_ = 0;
  bool under_way_ = false;
  absl::Time start_;
  // The timing metric's name for the current phase, or nullopt if no phase is open.
  std::optional<std::string> timing_;
  std::optional<TraceSpan> traced_;
  std::vector<v1::StepReport::Span> timeline_;
  std::map<std::string, double> seconds_;
  std::map<std::string, int64_t> memory_bytes_;
};

}  // namespace rankherd
