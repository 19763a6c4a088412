// Runs the phases of a step: announces and times each, and asks between them whether to go on.
#pragma once

#include "absl/functional/function_ref.h"
#include "absl/time/clock.h"
#include "common/status.h"
#include "common/trace.h"
#include "driver/step.h"
#include "rankherd/driver.h"

namespace rankherd {

using GoOn = absl::FunctionRef<absl::StatusOr<bool>()>;

class Phases {
 public:
  Phases(Job& job, Step& step, GoOn go_on) : job_(job), step_(step), go_on_(go_on) {}

  // Does nothing once the step has been given up. `timing` is verl's name for the phase.
  absl::Status Run(std::string_view name, const std::string& timing,
                   absl::FunctionRef<absl::Status()> work) {
    RH_ASSIGN(const bool wanted, go_on_());
    given_up_ = given_up_ || !wanted;
    if (given_up_) return absl::OkStatus();
    job_.SetPhase(step_.number, name);
    const TraceSpan traced(name);
    const absl::Duration before = elapsed();
    RH_TRY(work());
    const absl::Duration taken = elapsed() - before;
    step_.timings[timing] += taken;
    v1::StepReport::Span& span = step_.timeline.emplace_back();
    span.set_phase(name);
    span.set_start(absl::ToDoubleSeconds(before));
    span.set_seconds(absl::ToDoubleSeconds(taken));
    return absl::OkStatus();
  }

  bool given_up() const { return given_up_; }
  absl::Duration elapsed() const { return absl::Now() - start_; }

 private:
  Job& job_;
  Step& step_;
  const GoOn go_on_;
  const absl::Time start_ = absl::Now();
  bool given_up_ = false;
};

}  // namespace rankherd
