// What a diagnosis concludes.
#pragma once

#include "controller/diagnosis/activity.h"

namespace rankherd {

struct Verdict {
  // Without its time, step and phase, and without those affected.
  v1::Error error;
  // The processes of `error.culprits`.
  Processes culprits = {};
  Inquiry inquiry = {};

  // For what one actor did.
  void BlameActing(const ProcessRecord& process) {
    culprits.push_back(&process);
    *error.add_culprits() = ActingActor(process);
  }

  // For what befell a whole process. The acting actor comes first.
  void BlameAll(const ProcessRecord& process) {
    BlameActing(process);
    const std::string acting = error.culprits().rbegin()->role();
    for (v1::ActorRef& actor : ActorsOf(process)) {
      if (actor.role() != acting) *error.add_culprits() = std::move(actor);
    }
  }
};

}  // namespace rankherd
