// Transition applies one event's changes to the state. This header is internal to the state machine
// that core.h declares.
#pragma once

#include <functional>
#include <string>

#include "absl/strings/str_cat.h"
#include "controller/core/core.h"

namespace rankherd {

// A witness is a process whose stack trace and recent collectives serve as evidence. A job keeps
// that evidence for at most this many exited processes, and requests it from at most this many.
inline constexpr size_t kMaxWitnesses = 64;

// The controller stops waiting for a process this long after telling it to stop. Even SIGKILL does
// not end a process that is stuck in a hung device driver or file system.
inline constexpr absl::Duration kWriteOffAfter = absl::Seconds(30);

template <class... Parts>
absl::Status Refusal(const Parts&... parts) {
  return absl::FailedPreconditionError(absl::StrCat(parts...));
}

// Returns whether a host, or an address with a port, can be reached only from its own machine.
inline bool IsLocalOnly(std::string_view host) {
  return host.starts_with("127.") || host == "::1" || host.starts_with("[::1]") ||
         host == "localhost" || host.starts_with("localhost:");
}

// Transition has the operations that all event handlers share, and collects the event's commands.
struct Transition {
  absl::Time now() const { return state.clock.now(); }

  // Sends a command to a node's agent reliably. It takes effect exactly once, unless the node is
  // lost.
  void Command(const std::string& node, wire::AgentCommand command);
  // Sends a command without adding it to the node's retransmission queue. Use this to resend a
  // numbered command, or for a command that may be lost.
  void Transmit(const std::string& node, wire::AgentCommand command);
  ProcessId Launch(JobRecord& job, const std::string& gang, int rank, int gang_size,
                   const std::string& program, const Seat& seat);
  void LaunchDriver(JobRecord& job);
  void Respond(const JobRecord& job, ProcessId process, int64_t request,
               const wire::Response& response = {});
  void Refuse(const JobRecord& job, ProcessId process, int64_t request, const absl::Status& why);

  // Ends the job with `outcome`, unless it has already ended. Then calls `keep_processes`, if it is
  // given, and stops the job's processes unless that returns true.
  void EndJob(JobRecord& job, JobState outcome, const std::function<bool()>& keep_processes = {});
  // Ends the job as failed. `error` must be complete except for its time, which is set here.
  void FailJob(JobRecord& job, v1::Error error, const std::set<ProcessId>& culprits = {});
  // Adds a command that writes `error` to the job's error file, if the job has one.
  void RecordError(const JobRecord& job, const v1::Error& error);
  void StopProcesses(JobRecord& job);
  // Stops one process without stopping the rest of its job.
  void Dismiss(JobRecord& job, ProcessRecord& process);
  // Tells a worker to abandon its calls and groups, and to serve the current attempt's driver.
  void Reset(JobRecord& job, ProcessRecord& process);
  void AskDriverToWindDown(const JobRecord& job);
  void WriteOff(JobRecord& job, ProcessRecord& process);
  void MarkGone(JobRecord& job, ProcessRecord& process);
  void ClearGroups(JobRecord& job);
  // Has the agent of `node` free what it keeps in memory for the job, unless it has nothing.
  void ForgetAgent(JobRecord& job, const std::string& node);

  // Mark a record for saving. Any code that changes a durable field must call one of these.
  void Changed(const JobRecord& job) { state.unsaved.jobs.insert(job.number); }
  void Changed(const JobRecord& job, const ProcessRecord& process) {
    state.unsaved.parts.insert({job.number, JobPart::Kind::kProcess, process.id});
  }
  void ChangedGroup(const JobRecord& job, const std::string& name) {
    state.unsaved.parts.insert({job.number, JobPart::Kind::kGroup, 0, name});
  }
  void ChangedLayout(const JobRecord& job) { state.unsaved.parts.insert({job.number}); }
  void Changed(const NodeRecord& node) { state.unsaved.nodes.insert(node.offer.name()); }

  ClusterState& state;
  absl::Time wall;
  Commands commands = {};
  // The jobs that have settled during this event, and so may have slots to release.
  std::set<JobNumber> settled = {};
};

// These functions track which agents are alive. They are defined in membership.cc.
void HandleJoin(Transition& transition, const wire::NodeOffer& offer);
void LoseNode(Transition& transition, const std::string& name);
void CheckHeartbeats(Transition& transition);

// These functions replicate secrets to agents and get them back after a restart, because the
// controller never stores secrets. They are defined in secrets.cc.
void ReplicateSecrets(Transition& transition);
void RecoverSecrets(Transition& transition, NodeRecord& keeper, const wire::KeptSecrets& kept);
void FailIfSecretsAreLost(Transition& transition, JobRecord& job);

// These functions handle a process's requests, such as to start a gang or check a path. They are
// defined in requests.cc.
void HandleRequest(Transition& transition, JobRecord& job, ProcessId sender,
                   const wire::Request& request);
// Answers the request with which `driver` asked for the gang, by sending its workers' addresses.
void AnnounceGang(Transition& transition, const JobRecord& job, ProcessId driver,
                  const GangRecord& gang);
void HandleListening(Transition& transition, JobRecord& job, ProcessRecord& worker,
                     const std::string& address);
void HandleInspection(Transition& transition, const std::string& node,
                      const wire::Inspection& inspection);

// Answers a driver's request for the whereabouts of its job.
void Locate(Transition& transition, JobRecord& job, ProcessId driver, int64_t request);
wire::AgentAddress AgentAddressOf(const ClusterState& state, const JobRecord& job,
                                  const std::string& node);

// These functions build collective groups. They are defined in groups.cc. Each answers the request
// unless it returns an error.
absl::Status CreateGroups(Transition& transition, JobRecord& job, const wire::Request& request);
absl::Status JoinGroup(Transition& transition, const JobRecord& job, ProcessId sender,
                       const wire::Request& request);
absl::Status Contribute(Transition& transition, JobRecord& job, ProcessId sender,
                        const wire::Request& request);

// These functions track which job holds which slot. They are defined in slots.cc.

// Returns whether the job still holds `seat`. A new agent with other slots may have taken over the
// node's name since the job was placed.
bool IsHeld(const ClusterState& state, const JobRecord& job, const Seat& seat);
// Frees the slots of a settled job, and drops the vitals and groups that it no longer needs.
void ReleaseSlots(Transition& transition, JobRecord& job);
// Frees the slots and the snapshots that a running job has left behind.
void ReleaseVacated(Transition& transition, JobRecord& job);
std::vector<NodeCapacity> CapacitiesOf(const ClusterState& state);
Demand DemandOf(const wire::Submission& submission);
void StartPendingJobs(Transition& transition);
void FailIfUnschedulable(Transition& transition, JobRecord& job);

// These functions restart a job after an error. They are defined in recovery.cc.

// Starts a recovery and returns true, or returns false if the job must fail. In that case it may
// add the reason to the hint of `error`.
bool TryToRecover(Transition& transition, JobRecord& job, v1::Error& error,
                  const std::set<ProcessId>& culprits);
// Stops the driver and resets the workers. A new driver is started once the job has its slots.
void BeginClearing(Transition& transition, JobRecord& job);
void ContinueRecovery(Transition& transition, JobRecord& job);
void HandleRecovered(Transition& transition, JobRecord& job, const wire::Recovered& recovered);

bool HoldsState(const JobRecord& job, const ProcessRecord& process);
// Returns whether the driver is in the phase that changes the job's state, such as an optimizer
// update, and all processes that hold state are healthy enough to finish that phase.
bool MayLinger(const JobRecord& job);
// Stops a worker that has failed to reset, and warns the user. `waited` is the time since the
// worker was told to reset.
void DismissIfNotReset(Transition& transition, JobRecord& job, ProcessRecord& process,
                       absl::Duration waited);

// These functions save the state of a job that has ended. They are defined in rescue.cc.

// Starts a rescue. Returns false if there is nothing to save, or no worker is left to save it.
bool BeginRescue(Transition& transition, JobRecord& job, const std::set<ProcessId>& culprits);
void ContinueRescue(Transition& transition, JobRecord& job);
void HandleRescueReport(Transition& transition, JobRecord& job, ProcessRecord& process,
                        const wire::Report& report);
// Cancels a job whose driver cannot save and stop as it was asked to, and rescues its steps.
void StopWithRescue(Transition& transition, JobRecord& job);
// Calls StopWithRescue() if the driver has not stopped soon after it was asked to, and is in a
// phase that may be abandoned.
void ForceSlowWindDown(Transition& transition, JobRecord& job);

// These functions warn the user about stalled processes. They are defined in suspects.cc.

void WarnOfSuspects(Transition& transition, JobRecord& job);
void HandleStacks(JobRecord& job, const wire::Findings& findings);

// These functions choose the slots of a recovering job. They are defined in reseating.cc.

// Returns whether there are enough free slots to move the job's ranks off `seats`.
bool CouldMoveFrom(const ClusterState& state, const JobRecord& job, const std::set<Seat>& seats);
// Removes a dismissed process from its job, and quarantines its slot if it has not been reaped.
void EraseProcess(Transition& transition, JobRecord& job, ProcessRecord& process);
// Moves ranks off unusable slots, and returns whether every rank has a slot. This may dismiss
// workers, shrink the job or fail the job.
bool Reseat(Transition& transition, JobRecord& job);
// Returns whether a move would let the job grow, or take it off a node that is being evacuated.
bool HasBetterSeats(const ClusterState& state, const JobRecord& job);

// These functions restart a healthy job on other slots. They are defined in moves.cc.

void OfferMoves(Transition& transition);
// Begins the move that the driver has accepted, or answers `request` if there is no longer a
// reason.
void HandleMoveRequest(Transition& transition, JobRecord& job, int64_t request);

// These functions turn a job's evidence into one error. They are defined in inquest.cc.

// Diagnoses a running job if a diagnosis is due. Once a verdict is confirmed, the job either starts
// to recover or fails.
void Review(Transition& transition, JobRecord& job);
void HandleFindings(JobRecord& job, const std::string& node, const wire::Findings& findings);

}  // namespace rankherd
