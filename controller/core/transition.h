// One event's changes to the state. Internal to the state machine of core.h.
#pragma once

#include <functional>
#include <string>

#include "controller/core/core.h"

namespace rankherd {

// Stacks and rings are kept of so many processes that exit, and asked of so many that live.
inline constexpr size_t kMaxWitnesses = 64;

// For a process that even SIGKILL does not end, as in a hung driver or file system.
inline constexpr absl::Duration kWriteOffAfter = absl::Seconds(30);

// What every part of the state machine can do.
struct Transition {
  absl::Time now() const { return state.clock.now(); }

  // Takes effect exactly once, unless the node is lost.
  void Command(const std::string& node, wire::AgentCommand command);
  // For a command that has its number, or needs none.
  void Transmit(const std::string& node, wire::AgentCommand command);
  ProcessId Launch(JobRecord& job, const std::string& gang, int rank, int gang_size,
                   const std::string& program, const Seat& seat);
  void LaunchDriver(JobRecord& job);
  void Respond(const JobRecord& job, ProcessId process, int64_t request,
               const wire::Response& response = {});
  // `requests` has the id of each process's request.
  void Respond(const JobRecord& job, const std::map<ProcessId, int64_t>& requests,
               const wire::Response& response);
  void Refuse(const JobRecord& job, ProcessId process, int64_t request, const absl::Status& why);

  // Does nothing to a job that has ended. Its processes are stopped unless `keep_processes`, which
  // is called once it has ended, returns true.
  void EndJob(JobRecord& job, JobState outcome, const std::function<bool()>& keep_processes = {});
  // With `error`, which lacks only its time.
  void FailJob(JobRecord& job, v1::Error error, const std::set<ProcessId>& culprits = {});
  // Has the error written to the job's file, if it has one.
  void RecordError(const JobRecord& job, const v1::Error& error);
  void StopProcesses(JobRecord& job);
  // Stops one, of a job that goes on.
  void Dismiss(JobRecord& job, ProcessRecord& process);
  // Has a worker give up its calls and groups, for the driver of the current attempt.
  void Reset(JobRecord& job, ProcessRecord& process);
  void AskDriverToWindDown(const JobRecord& job);
  void WriteOff(JobRecord& job, ProcessRecord& process);
  void MarkGone(JobRecord& job, ProcessRecord& process);

  // Whatever changes a stored part of one must call these.
  void Changed(const JobRecord& job) { state.unsaved.jobs.insert(job.number); }
  void Changed(const NodeRecord& node) { state.unsaved.nodes.insert(node.offer.name()); }

  ClusterState& state;
  absl::Time wall;
  Commands commands = {};
  // Those that may have slots to give back.
  std::set<JobNumber> settled = {};
};

// Which agents are there. Defined in membership.cc.
void HandleJoin(Transition& transition, const wire::NodeOffer& offer);
void LoseNode(Transition& transition, const std::string& name);
void CheckHeartbeats(Transition& transition);

// Secrets are never stored, so agents keep them against a restart. Defined in secrets.cc.
void EntrustSecrets(Transition& transition);
void RecoverSecrets(Transition& transition, NodeRecord& keeper, const wire::KeptSecrets& kept);
void FailIfSecretsAreLost(Transition& transition, JobRecord& job);

// Starts gangs, builds groups and checks paths, at a process's request. Defined in requests.cc.
void HandleRequest(Transition& transition, JobRecord& job, ProcessId sender,
                   const wire::Request& request);
// Answers the request with which `driver` asked for the gang.
void AnnounceGang(Transition& transition, const JobRecord& job, ProcessId driver,
                  const GangRecord& gang);
void HandleListening(Transition& transition, JobRecord& job, ProcessRecord& worker,
                     const std::string& address);
void HandleInspection(Transition& transition, const std::string& node,
                      const wire::Inspection& inspection);

// Which job holds which slot. Defined in slots.cc.
// Another agent may have taken the node's name since the job got the seat, with slots of its own.
bool IsHeld(const ClusterState& state, const JobRecord& job, const Seat& seat);
// Of a settled job, and with them the evidence that it needs no more.
void ReleaseSlots(Transition& transition, JobRecord& job);
std::vector<NodeCapacity> CapacitiesOf(const ClusterState& state);
Demand DemandOf(const wire::Submission& submission);
void StartPendingJobs(Transition& transition);
void FailIfUnschedulable(Transition& transition, JobRecord& job);

// Restarts a job after an error. Defined in recovery.cc.
// If it does not, it may say why in the error's hint.
bool TryToRecover(Transition& transition, JobRecord& job, v1::Error& error,
                  const std::set<ProcessId>& culprits);
void ContinueRecovery(Transition& transition, JobRecord& job);
void HandleRecovered(Transition& transition, JobRecord& job, const wire::Recovered& recovered);

bool HoldsState(const JobRecord& job, const ProcessRecord& process);
// Whether the driver is in the middle of changing the job's state, and can finish that.
bool MayLinger(const JobRecord& job);
// Dismisses and names a worker that cannot be reset, after it was asked `waited` ago.
void DismissIfNotReset(Transition& transition, JobRecord& job, ProcessRecord& process,
                       absl::Duration waited);

// Saves the state of a job that has ended. Defined in rescue.cc.

// Returns false if there is nothing to save, or nobody who could.
bool BeginRescue(Transition& transition, JobRecord& job, const std::set<ProcessId>& culprits);
void ContinueRescue(Transition& transition, JobRecord& job);
void HandleRescueReport(Transition& transition, JobRecord& job, ProcessRecord& process,
                        const wire::Report& report);
// Cancels a job that was asked to save and stop, and whose driver cannot do that.
void StopWithRescue(Transition& transition, JobRecord& job);
// Does so once the driver has been in a long phase for a while since the request.
void HurryWindDown(Transition& transition, JobRecord& job);

// Warns of processes that stand still. Defined in suspects.cc.

void WarnOfSuspects(Transition& transition, JobRecord& job);
void HandleStacks(JobRecord& job, const wire::Findings& findings);

// The slots of a job that recovers. Defined in reseating.cc.
bool CouldMoveFrom(const ClusterState& state, const JobRecord& job, const std::set<Seat>& seats);
// Erases a process that was dismissed.
void Forget(Transition& transition, JobRecord& job, ProcessRecord& process);
// Whether each rank now has a slot. It may dismiss workers, shrink the job, or fail it.
bool Reseat(Transition& transition, JobRecord& job);

// From evidence to one error. Defined in inquest.cc.
// Diagnoses a running job if that is due. Once a verdict stands, the job recovers or fails.
void Review(Transition& transition, JobRecord& job);
void HandleFindings(JobRecord& job, const std::string& node, const wire::Findings& findings);

}  // namespace rankherd
