// This file defines all of the controller's state, as plain data. A job has these states:
//
//   PENDING ──placed──▶ RUNNING ──driver succeeds──▶ SUCCEEDED
//      ├──never fits───────┼──a verdict stands────▶ FAILED
//      └───────────────────┴──cancel, or saved────▶ CANCELLED
//
// A running job may be RECOVERING for a while, as controller/core/recovery.cc describes. If a job
// ends with finished steps that are not in a checkpoint, those are saved before its processes are
// stopped, as controller/core/rescue.cc describes.
//
// A job that has ended is "settled" once each of its processes has been reaped or written off
// (given up as unreachable or unkillable). Its slots are freed only then. The slot of a written-off
// process stays taken until that process is reaped.
//
// controller/core/records.h says which parts of the state survive a restart. Code that changes one
// of them must call Transition::Changed().
//
// Times are read from ClusterState::clock, except for wall-clock times, whose names say so.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/time/time.h"
#include "common/actor_names.h"
#include "common/observer_clock.h"
#include "common/rpc/sequencer.h"
#include "rankherd/v1/job_detail.pb.h"
#include "rankherd/wire/control.pb.h"
#include "scheduler/placement.h"

namespace rankherd {

// The phase that a job is in until its driver reports another one.
inline constexpr std::string_view kFirstPhase = "startup";
inline constexpr std::string_view kRecoveryPhase = "recovery";

// Job numbers increase in the order of submission.
using JobNumber = int64_t;
using ProcessId = int64_t;

struct NodeRecord {
  int64_t incarnation() const { return offer.incarnation(); }

  // The agent's latest registration, updated with the slots that are currently set aside. It also
  // fences off old agents: messages from any other incarnation are dropped.
  wire::NodeOffer offer;
  // Whether the controller has given up on the node. Its agent must then end its processes and
  // register as a new incarnation.
  bool lost = false;
  // Whether the node is closed to new jobs. This carries over to a new agent with the same name.
  bool drained = false;
  // Whether the jobs on a drained node should move off it.
  bool evacuated = false;
  // The job that holds each slot, or 0 for a slot that no job holds.
  std::vector<JobNumber> slots;
  Sequencer<wire::AgentCommand> link = {};

  // When the agent was last heard from. After a restart of the controller this is set to a future
  // time, to give the agent a grace period in which to reconnect.
  absl::Time last_heard;
  absl::Time last_heard_by_wall;
  bool silent = false;
  // Whether the agent's stream has closed. The agent may still reconnect.
  bool disconnected = false;
  // Whether the controller has restarted and has not yet received this node's vitals.
  bool returning = false;
  wire::Load load = {};
  // The jobs whose secrets this node's agent holds a copy of.
  std::set<JobNumber> holds_secrets_of = {};
};

struct ProcessRecord {
  bool is_driver() const { return gang == kDriverRole; }

  ProcessId id = 0;
  std::string gang;
  int rank = 0;
  Seat seat;
  int pid = 0;
  std::string address = {};
  std::vector<std::string> roles = {};
  wire::Vitals vitals = {};
  // The seconds for which this process's gang waited for it, in a ring of 10-second buckets. This
  // is the input of straggler detection.
  std::array<float, 6> held_up = {};
  // Whether the process has reported a fault or success, so that its exit is not a new fault.
  bool concluded = false;
  bool exited = false;
  // Whether the process is unreachable or unkillable, so that its job no longer waits for it.
  bool written_off = false;
  // Whether the process has been reaped or its node is lost, or it was never started.
  bool gone = false;
  // These two are used in a recovery or a rescue. A `dismissed` process has been told to stop. A
  // `resetting` worker has been told to reset, and has not yet confirmed that it has.
  bool dismissed = false;
  bool resetting = false;
  // Whether the process is stalled and has been asked for a stack trace, which `stack` then holds.
  bool suspected = false;
  std::string stack = {};
};

struct GangRecord {
  // The gang's workers, indexed by rank.
  std::vector<ProcessId> processes;
  std::string device;
  // The id of the driver's request to start the gang. The request is answered when `starting`, the
  // number of workers that are not yet listening, reaches 0.
  int64_t request = 0;
  int starting = 0;
  // The gang's own restart limit. If it is set, it replaces the job's limit for this gang.
  std::optional<int> max_restarts = {};
};

struct GroupRecord {
  struct Arrival {
    int64_t request = 0;
    std::string data;
  };

  int64_t epoch = 0;
  // The group's members, indexed by rank.
  std::vector<ProcessId> members;
  // The number of the bootstrap all-gather that is in progress, and the contributions that have
  // arrived for it, keyed by rank.
  int64_t round = 0;
  std::map<int, Arrival> arrivals = {};
};

// The progress of a driver's request to check that all of its job's nodes can read a path.
struct PathCheck {
  std::set<std::string> unanswered;
  // The error from each node that cannot read the path, keyed by node name.
  std::map<std::string, std::string> problems = {};
};

// The lower limit of every timeout. Heartbeats are too infrequent to enforce a shorter one.
inline constexpr absl::Duration kShortestTimeout = absl::Seconds(1);

// A job's timeouts. The defaults are the same as those of a job file.
struct Timeouts {
  // Returns the time for which one node waits for another node's agent. It outlasts the wait for a
  // silent node, so that a lost node is not taken for a network fault.
  absl::Duration for_agents() const { return std::max(progress, node + absl::Seconds(1)); }

  absl::Duration progress = absl::Seconds(60);
  absl::Duration frozen = absl::Seconds(60);
  absl::Duration node = absl::Seconds(10);
  absl::Duration io = absl::Minutes(15);
  absl::Duration startup = absl::Minutes(15);
  absl::Duration schedule = absl::Minutes(5);
};

// A process's unexpected exit, or an error that a process has reported.
struct Fault {
  // The process in which the fault happened.
  ProcessId process = 0;
  v1::Error error;
  // The error's summary without its subject, for example "was killed by SIGSEGV".
  std::string predicate;
  // The rank of the fault as a root cause. The lower the value, the less likely it is that the
  // fault only resulted from a fault in another process.
  enum class Standing : uint8_t { kKilled, kOwn, kInCollective, kLostConnection };
  Standing standing = Standing::kOwn;
};

struct NodeLoss {
  bool disconnected = false;
  absl::Duration silence;
  absl::Time last_heard_by_wall;
};

// Describes the evidence that an inquest must gather before a verdict may be announced.
struct Inquiry {
  bool operator==(const Inquiry&) const = default;

  // How long to wait before querying the nodes, so that other processes can report the same fault
  // or its cause.
  absl::Duration delay = absl::ZeroDuration();
  // How long to wait for the nodes' answers. After that, the verdict is decided without them.
  absl::Duration timeout = absl::InfiniteDuration();
  // Whether to collect stack traces, and whether to probe the network between the nodes.
  bool stacks = false;
  bool probes = false;
  // Whether the verdict may be announced only if a network probe fails.
  bool needs_broken_link = false;
};

// An inquest confirms a tentative verdict. The verdict is announced only if the diagnosis is the
// same on fresh evidence, which the job's agents gather after the verdict was first reached.
struct Inquest {
  int64_t id = 0;
  v1::Error::Kind kind = v1::Error::KIND_UNSPECIFIED;
  Inquiry inquiry;
  absl::Time opened;
  std::optional<absl::Time> asked = {};
  // The processes whose recent collectives and stack traces were requested.
  std::set<ProcessId> witnesses = {};
  std::set<std::string> unanswered = {};
  // The probe results and adapter states from each node. Findings about processes are left out.
  std::map<std::string, wire::Findings> networks = {};
};

struct Recovery {
  // The job is diagnosed only in stage kNone. controller/core/recovery.cc describes the others.
  enum class Stage : uint8_t { kNone, kLingering, kClearing };
  Stage stage = Stage::kNone;
  // The time at which the kClearing stage began.
  absl::Time since;
  int attempt = 0;
  // The number of restarts since the last checkpoint, or since `furthest_step` last increased. A
  // gang with its own limit is counted under its name, and all else under the empty string.
  std::map<std::string, int> restarts;
  int furthest_step = 0;
  // The most recent errors that caused a recovery. An error's `recovery` field is set once the job
  // has recovered from it.
  std::vector<v1::Error> incidents;
  // The number of times that the worker in each slot has been blamed for an error.
  std::map<Seat, int> strikes;
  // The slots that the job has stopped using. It keeps holding them, so that nothing else is placed
  // on them until the job ends.
  std::set<Seat> quarantined;
  // The healthy slots that the job has left. It holds them until it has finished its next step, by
  // when it no longer needs the snapshots on their nodes.
  std::set<Seat> vacated;
  // The slots that have been the only culprit of a SILENT_CORRUPTION.
  std::set<Seat> corrupted;
  // Whether the current restart is a move, for which no error is the reason.
  bool moving = false;
  int moved_after_step = 0;
  // Whether the current driver has been offered a move. It is offered again after a restart.
  bool move_offered = false;
};

struct Rescue {
  enum class Stage : uint8_t { kNone, kLingering, kResetting, kSaving };

  Stage stage = Stage::kNone;
  absl::Time since;
  ProcessId rescuer = 0;
};

// A pending warning about stalled processes, which is issued once their stack traces arrive.
struct Suspicion {
  int64_t id = 0;
  absl::Time asked;
  std::vector<ProcessId> suspects = {};
  bool answered = false;
};

enum class JobState : uint8_t { kPending, kRunning, kSucceeded, kFailed, kCancelled };

struct JobRecord {
  bool IsResident(const ProcessRecord& process) const {
    return std::ranges::count(submission.recovery().resident_gangs(), process.gang) > 0;
  }
  bool ended() const { return state != JobState::kPending && state != JobState::kRunning; }
  bool settled() const { return ended() && awaited_processes == 0 && !awaits_rescuer(); }
  // Returns whether a rescuer is yet to be started, which it may be even if no process is left.
  bool awaits_rescuer() const {
    return rescue.stage != Rescue::Stage::kNone && rescue.rescuer == 0 && !stopped_at;
  }
  // Returns whether the job has failed and its processes are being kept alive for debugging.
  bool kept() const { return ended() && !settled() && !stopped_at && !rescuing(); }
  bool rescuing() const {
    return rescue.stage != Rescue::Stage::kNone && !settled() && !stopped_at;
  }

  bool recovering() const {
    return !ended() && !recovery.incidents.empty() && !recovery.incidents.back().has_recovery();
  }

  void ForgetEvidence() {
    faults.clear();
    returned_errors.clear();
    findings.clear();
    inquest.reset();
  }

  // Returns whether the values of the job's secrets are missing. That happens only after a restart
  // of the controller, until an agent sends its copy back.
  bool lacks_secrets() const { return secrets.size() < submission.secrets().size(); }

  JobNumber number = 0;
  std::string id;
  // The job as it was submitted, but with the values of its secrets moved to `secrets`. Its large
  // and private fields are cleared when the job ends.
  wire::Submission submission;
  std::map<std::string, std::string> secrets;
  absl::Time secrets_due;
  Timeouts timeouts;
  JobState state = JobState::kPending;
  // Whether the job's driver has been asked to save a checkpoint and stop.
  bool winding_down = false;
  absl::Time winding_down_since;
  // Whether the job was cancelled without losing any finished step.
  bool resumable = false;
  absl::Time submitted_by_wall;
  std::optional<absl::Time> started_by_wall;
  std::optional<absl::Time> ended_by_wall;

  std::string waiting_for;
  // What the driver itself has reported that it is waiting for.
  std::string driver_waits_for;
  // The total slots of the backfilled jobs that may have delayed this one. See scheduler/queue.h.
  int64_t overtaken_slots = 0;
  // The time since which the job has been too large for the known nodes, and what they lack.
  std::optional<absl::Time> unfit_since;
  std::vector<std::string> shortfalls;
  Placement placement;
  // The nodes on which the job has slots or processes.
  std::set<std::string> nodes;
  // The agents that may hold data of the job in memory, by node, with the addresses of their
  // services. An address is empty until a process of the job has started there.
  std::map<std::string, std::string> agents;

  ProcessId driver = 0;
  std::map<ProcessId, ProcessRecord> processes;
  // `live_processes` counts the processes that are not gone. `awaited_processes` counts the live
  // processes that have not been written off.
  int live_processes = 0;
  int awaited_processes = 0;
  std::optional<absl::Time> stopped_at;
  std::map<std::string, GangRecord> gangs;
  std::map<std::string, GroupRecord> groups;
  // The path checks in progress, keyed by the id of the driver's request.
  std::map<int64_t, PathCheck> path_checks;

  wire::Phase phase;
  absl::Time phase_since;
  int finished_steps = 0;
  int total_steps = 0;
  // The most recent notes, and the number of older notes that have been dropped.
  std::deque<wire::Note> notes;
  int64_t dropped_notes = 0;
  v1::History history;

  // This group of fields and each process's vitals are the input of diagnosis. ForgetEvidence()
  // clears faults, returned errors, findings and the inquest when the job recovers or ends.
  std::vector<Fault> faults;
  // The last error that each worker returned to the driver. It is not yet a fault, because the
  // driver may handle it.
  std::map<ProcessId, Fault> returned_errors;
  std::map<std::string, NodeLoss> lost_nodes;
  std::map<ProcessId, wire::ProcessFindings> findings;
  std::optional<Inquest> inquest;

  absl::Time reviewed_at;
  absl::Time review_due;
  std::optional<Suspicion> suspicion;
  // The time of the last warning about each stall, which is used to rate-limit warnings.
  std::map<std::string, absl::Time> warned;

  Recovery recovery;
  Rescue rescue;

  std::string error_file;
  std::optional<v1::Error> error;
  // Whether the attempt to write `error` to `error_file` is over, even if it failed.
  bool error_recorded = false;
  // Which processes were waiting for which when the error was announced.
  std::vector<v1::Wait> waits;
};

// A JobPart identifies a part of a job that is stored apart from the rest, so that a change to a
// large job rewrites little.
struct JobPart {
  auto operator<=>(const JobPart&) const = default;
  // The layout is the job's placement, gangs and agents.
  enum class Kind : uint8_t { kLayout, kProcess, kGroup };

  JobNumber job = 0;
  Kind kind = Kind::kLayout;
  ProcessId process = 0;
  std::string group = {};
};

// The keys of the records that have been changed or removed since the state was last stored.
struct Unsaved {
  bool empty() const {
    return nodes.empty() && jobs.empty() && parts.empty() && submissions.empty();
  }
  // Adds the job's main record and all of its present parts.
  void AddWhole(const JobRecord& job) {
    jobs.insert(job.number);
    parts.insert({job.number});
    for (const auto& [id, process] : job.processes)
      parts.insert({job.number, JobPart::Kind::kProcess, id});
    for (const auto& [name, group] : job.groups)
      parts.insert({job.number, JobPart::Kind::kGroup, 0, name});
  }

  std::set<std::string> nodes;
  std::set<JobNumber> jobs;
  std::set<JobPart> parts;
  std::set<JobNumber> submissions;
};

struct ClusterState {
  ObserverClock clock;
  std::map<std::string, NodeRecord> nodes;
  std::map<JobNumber, JobRecord> jobs;
  // The job of each process that is not gone. Messages about any other process are dropped.
  std::map<ProcessId, JobNumber> job_of_process;
  absl::Time heartbeat_check_due;
  // The last id that was assigned. Job numbers, process ids, epochs and inquest ids all share it.
  int64_t last_id = 0;
  // Whether the scheduler must run. Any change that may free or add a slot, or queue a job, sets
  // it.
  bool reschedule = false;
  Unsaved unsaved;
};

}  // namespace rankherd
