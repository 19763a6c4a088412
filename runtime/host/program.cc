// This file implements the entry point of a program that is both a job's driver and its workers.
#include "rankherd/actor.h"
#include "rankherd/driver.h"
#include "runtime/agent_link.h"

namespace rankherd {

int RunProgram(const ActorRegistry& actors, const std::function<absl::Status(Job&)>& run) {
  const AgentLink* const link = AgentLink::OpenAs(AgentLink::Part::kEither);
  if (link == nullptr) return 2;
  return link->is_driver() ? RunDriver(run) : RunWorker(actors);
}

}  // namespace rankherd
