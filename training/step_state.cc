#include "training/step_state.h"

#include <algorithm>
#include <utility>

#include "absl/time/clock.h"
#include "common/log.h"
#include "common/text.h"

namespace rankherd {

void StepState::Begin(int step) {
  number_ = step;
  under_way_ = true;
  start_ = absl::Now();
  for (const wire::Drill& drill : drills_) {
    // A NON_FINITE drill repeats in every later step, because one non-finite gradient only skips an
    // update and does not fail the job.
    const bool lasts = drill.kind() == wire::Drill::NON_FINITE;
    const bool has_fired = drill.step() <= job_.attempt().faulted_step;
    if (lasts ? step >= drill.step() : step == drill.step() && !has_fired) armed_.push_back(drill);
  }
}

absl::Duration StepState::elapsed() const { return absl::Now() - start_; }

void StepState::EnterPhase(std::string_view name, std::string_view timing) {
  EndPhase();
  RH_LOG(kDebug, "step ", number_, " enters phase ", name);
  job_.SetPhase(number_, name);
  if (!under_way_) return;
  timing_ = timing.empty() ? name : timing;
  traced_.emplace(name);
  timeline_.emplace_back().set_phase(ValidUtf8(name));
  timeline_.back().set_start(absl::ToDoubleSeconds(elapsed()));
}

void StepState::EndPhase() {
  if (!timing_) return;
  v1::StepReport::Span& span = timeline_.back();
  span.set_seconds(absl::ToDoubleSeconds(elapsed()) - span.start());
  seconds_[*timing_] += span.seconds();
  timing_.reset();
  traced_.reset();
}

Metrics StepState::End(v1::StepReport& report) {
  EndPhase();
  under_way_ = false;
  seconds_["step"] = absl::ToDoubleSeconds(elapsed());
  report.mutable_timeline()->Assign(timeline_.begin(), timeline_.end());
  timeline_.clear();

  Metrics metrics;
  for (const auto& [name, seconds] : std::exchange(seconds_, {}))
    metrics["timing_s/" + name] = seconds;
  double most = 0;
  for (const auto& [name, bytes] : std::exchange(memory_bytes_, {})) {
    const double gibibytes = static_cast<double>(bytes) / (1 << 30);
    metrics["perf/memory_gb/" + name] = gibibytes;
    most = std::max(most, gibibytes);
  }
  metrics["perf/max_memory_allocated_gb"] = most;
  return metrics;
}

void StepState::RecordPeakMemory(const std::string& name, int64_t bytes) {
  memory_bytes_[name] = std::max(memory_bytes_[name], bytes);
}

Drills StepState::DrillsFor(std::string_view role) const {
  Drills due;
  for (const wire::Drill& drill : armed_) {
    if (under_way_ && drill.role() == role) *due.Add() = drill;
  }
  return due;
}

Drills StepState::TakeDrills(std::string_view role) {
  Drills due = DrillsFor(role);
  if (under_way_)
    std::erase_if(armed_, [&](const wire::Drill& drill) { return drill.role() == role; });
  return due;
}

}  // namespace rankherd
