// One event's changes to the state. Internal to the state machine of core.h.
#pragma once

#include <string>

#include "controller/core.h"

namespace rankherd {

// What every part of the state machine can do.
struct Transition {
  ProcessId Launch(JobRecord& job, const std::string& gang, int rank, int gang_size,
                   const std::string& program, const Seat& seat);
  void Respond(const JobRecord& job, ProcessId process, int64_t request,
               wire::Response response = {});
  void Refuse(const JobRecord& job, ProcessId process, int64_t request, const absl::Status& why);

  ClusterState& state;
  absl::Time now;
  Commands commands = {};
};

// Starts gangs and builds groups, at a process's request. Defined in requests.cc.
void HandleRequest(Transition& transition, JobRecord& job, ProcessId sender,
                   const wire::Request& request);
void HandleListening(Transition& transition, JobRecord& job, ProcessRecord& worker,
                     const std::string& address);

}  // namespace rankherd
