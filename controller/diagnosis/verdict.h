// A Verdict is the result of a diagnosis: an error, and the processes that are to blame for it.
#pragma once

#include "controller/diagnosis/activity.h"

namespace rankherd {

struct Verdict {
  // The error. Its time, step, phase and affected actors are filled in later.
  v1::Error error;
  // The processes that host the actors in `error.culprits`.
  Processes culprits = {};
  Inquiry inquiry = {};

  // Blames only the process's current actor. Use this for an error in one actor's code.
  void BlameActing(const ProcessRecord& process) {
    culprits.push_back(&process);
    *error.add_culprits() = ActingActor(process);
  }

  // Blames all of the process's actors, the current one first. Use this when the whole process has
  // failed, as in a crash.
  void BlameAll(const ProcessRecord& process) {
    BlameActing(process);
    const std::string acting = error.culprits().rbegin()->role();
    for (v1::ActorRef& actor : ActorsOf(process)) {
      if (actor.role() != acting) *error.add_culprits() = std::move(actor);
    }
  }
};

}  // namespace rankherd
