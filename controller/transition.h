// One event's changes to the state. Internal to the state machine of core.h.
#pragma once

#include <string>

#include "controller/core.h"

namespace rankherd {

// What every part of the state machine can do.
struct Transition {
  absl::Time now() const { return state.clock.now(); }

  // Dropped if the node is lost.
  void Command(const std::string& node, wire::AgentCommand command);
  ProcessId Launch(JobRecord& job, const std::string& gang, int rank, int gang_size,
                   const std::string& program, const Seat& seat);
  void Respond(const JobRecord& job, ProcessId process, int64_t request,
               wire::Response response = {});
  void Refuse(const JobRecord& job, ProcessId process, int64_t request, const absl::Status& why);

  // Does nothing to a job that has ended.
  void EndJob(JobRecord& job, JobState outcome);
  void StopProcesses(JobRecord& job);

  ClusterState& state;
  absl::Time wall;
  Commands commands = {};
  // Set by whatever may have freed or added a slot, or brought a job that needs one.
  bool reschedule = false;
};

void AddNote(JobRecord& job, const wire::Note& note);

// Starts gangs and builds groups, at a process's request. Defined in requests.cc.
void HandleRequest(Transition& transition, JobRecord& job, ProcessId sender,
                   const wire::Request& request);
void HandleListening(Transition& transition, JobRecord& job, ProcessRecord& worker,
                     const std::string& address);

// Frees what settled jobs hold, and gives it to those that wait. Defined in slots.cc.
void Reschedule(Transition& transition);

// Diagnoses a running job if that is due, and fails it once a verdict stands. Defined in
// inquest.cc.
void Review(Transition& transition, JobRecord& job);
void HandleFindings(JobRecord& job, const std::string& node, const wire::Findings& findings);

}  // namespace rankherd
