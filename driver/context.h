// What the parts of the GRPO driver share.
#pragma once

#include "common/drill.h"
#include "driver/inputs.h"
#include "driver/model_actors.h"

namespace rankherd {

struct GrpoContext {
  Drills DrillsFor(std::string_view role, int step) const {
    Drills due;
    for (const wire::Drill& drill : drills) {
      // One such gradient is no fault, so that drill goes on.
      const bool lasts = drill.kind() == wire::Drill::NON_FINITE;
      const bool has_fired = drill.step() <= job.attempt().faulted_step;
      if (drill.role() == role &&
          (lasts ? step >= drill.step() : step == drill.step() && !has_fired))
        *due.Add() = drill;
    }
    return due;
  }

  Job& job;
  const v1::JobSpec& spec;
  JobInputs& inputs;
  ModelActors models;
  ActorGroup<Reward> reward;
  Drills drills;
  int total_steps;
};

}  // namespace rankherd
