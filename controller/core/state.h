// All that the controller knows, as plain data.
//
//   PENDING ──placed──▶ RUNNING ──driver succeeds──▶ SUCCEEDED
//      ├──never fits───────┼──a verdict stands────▶ FAILED
//      └───────────────────┴──cancel, or saved────▶ CANCELLED
//
// A running job may be RECOVERING for a while; controller/core/recovery.cc has the stages of that.
// One that ends with steps unsaved is rescued before its processes go; see
// controller/core/rescue.cc.
//
// A job that has ended is "settled" once each of its processes is reaped or written off. Only then
// are its slots free, and that of a process which was written off only when it is reaped after all.
//
// controller/core/records.h says what outlasts a restart, and how changes to it must be marked.
//
// Times are on ClusterState::clock, unless they say that they are the wall's.
#pragma once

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
#include "common/observer_clock.h"
#include "common/rpc/sequencer.h"
#include "rankherd/v1/job_detail.pb.h"
#include "rankherd/wire/control.pb.h"
#include "scheduler/placement.h"

namespace rankherd {

inline constexpr std::string_view kDriverRole = "driver";
// Until its driver names another.
inline constexpr std::string_view kFirstPhase = "startup";
inline constexpr std::string_view kRecoveryPhase = "recovery";

// In order of submission.
using JobNumber = int64_t;
using ProcessId = int64_t;

struct NodeRecord {
  int64_t incarnation() const { return offer.incarnation(); }

  // Its latest, with the slots that are set aside now. Messages of any other incarnation are
  // dropped.
  wire::NodeOffer offer;
  // Its agent must end its processes, and join anew.
  bool lost = false;
  // It gets no more jobs. This stays with its name.
  bool drained = false;
  // The job that holds each slot, or 0.
  std::vector<JobNumber> slots;
  Sequencer<wire::AgentCommand> link = {};

  // May lie in the future, for a node that is given time to return.
  absl::Time last_heard;
  absl::Time last_heard_by_wall;
  bool silent = false;
  // Its stream has closed, and its agent may yet open another.
  bool disconnected = false;
  // The controller has started again, and has not yet had this node's vitals.
  bool returning = false;
  wire::Load load = {};
  // The jobs whose secrets it keeps.
  std::set<JobNumber> entrusted = {};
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
  // Seconds for which its gang waited for it, in each of the last few stretches of time.
  std::array<float, 6> held_up = {};
  // It has reported a fault or its success, so its exit is no news.
  bool concluded = false;
  bool exited = false;
  // It is beyond reach, and its job does not wait for it.
  bool written_off = false;
  bool gone = false;
  // While its job recovers: it has been told to stop, or has yet to say that it is reset.
  bool dismissed = false;
  bool resetting = false;
  // It stands still, and has been asked for this stack.
  bool suspected = false;
  std::string stack = {};
};

struct GangRecord {
  // By rank.
  std::vector<ProcessId> processes;
  std::string device;
  // The driver's request, which is answered when `starting` reaches 0.
  int64_t request = 0;
  int starting = 0;
  // In place of the job's.
  std::optional<int> max_restarts = {};
};

struct GroupRecord {
  struct Arrival {
    int64_t request = 0;
    std::string data;
  };

  int64_t epoch = 0;
  // By rank.
  std::vector<ProcessId> members;
  // The all-gather under way, and who has arrived in it, by rank.
  int64_t round = 0;
  std::map<int, Arrival> arrivals = {};
};

// A driver's question, whether all nodes see a path.
struct PathCheck {
  std::set<std::string> unanswered;
  // By node.
  std::map<std::string, std::string> problems = {};
};

// Heartbeats could not keep a shorter one.
inline constexpr absl::Duration kShortestTimeout = absl::Seconds(1);

// For a submission that sets none, the same as in a job file.
struct Timeouts {
  absl::Duration progress = absl::Seconds(60);
  absl::Duration frozen = absl::Seconds(60);
  absl::Duration node = absl::Seconds(10);
  absl::Duration io = absl::Minutes(15);
  absl::Duration startup = absl::Minutes(15);
  absl::Duration schedule = absl::Minutes(5);
};

// A death, or an error that a process has told of.
struct Fault {
  // The process that it happened in.
  ProcessId process = 0;
  v1::Error error;
  // The summary without its subject, as in "was killed by SIGSEGV".
  std::string predicate;
  // The lower, the surer that it is not the result of another's fault.
  enum class Standing : uint8_t { kKilled, kOwn, kInCollective, kLostConnection };
  Standing standing = Standing::kOwn;
};

struct NodeLoss {
  bool disconnected = false;
  absl::Duration silence;
  absl::Time last_heard_by_wall;
};

// What a verdict needs before it may be announced.
struct Inquiry {
  bool operator==(const Inquiry&) const = default;

  // Before the nodes are asked: for others to report the same fault, or its cause.
  absl::Duration delay = absl::ZeroDuration();
  // After that: then it stands even if some have not answered.
  absl::Duration patience = absl::InfiniteDuration();
  bool stacks = false;
  bool probes = false;
  // The verdict stands only if a probe fails.
  bool needs_broken_link = false;
};

// A verdict is announced only if it still holds on evidence that was gathered after it was reached.
struct Inquest {
  int64_t id = 0;
  v1::Error::Kind kind = v1::Error::KIND_UNSPECIFIED;
  Inquiry inquiry;
  absl::Time opened;
  std::optional<absl::Time> asked = {};
  std::set<ProcessId> witnesses = {};
  std::set<std::string> unanswered = {};
  // By node, without their processes.
  std::map<std::string, wire::Findings> networks = {};
};

struct Recovery {
  // In any other than kNone, the job is not diagnosed.
  enum class Stage : uint8_t { kNone, kLingering, kClearing };
  Stage stage = Stage::kNone;
  // Of the clearing.
  absl::Time since;
  int attempt = 0;
  // Since the last checkpoint, or since `furthest_step` last rose. A gang that has its own limit
  // has its own count, and the job's is under the empty name.
  std::map<std::string, int> restarts;
  int furthest_step = 0;
  // The latest. Those without `recovery` are not over.
  std::vector<v1::Error> incidents;
  // How often a slot's worker has been at fault.
  std::map<Seat, int> strikes;
  // Slots that the job holds and does not use, so that they are set aside for as long as it runs.
  std::set<Seat> quarantined;
};

struct Rescue {
  enum class Stage : uint8_t { kNone, kLingering, kResetting, kSaving };

  Stage stage = Stage::kNone;
  absl::Time since;
  ProcessId rescuer = 0;
};

// A warning that waits for the stacks of those that it names.
struct Suspicion {
  int64_t id = 0;
  absl::Time asked;
  std::vector<ProcessId> suspects = {};
  bool answered = false;
};

enum class JobState : uint8_t { kPending, kRunning, kSucceeded, kFailed, kCancelled };

struct JobRecord {
  bool ended() const { return state != JobState::kPending && state != JobState::kRunning; }
  bool settled() const { return ended() && awaited_processes == 0; }
  // It has failed, and its processes are left as they are for a debugger.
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

  // Only after a restart, until an agent has handed them back.
  bool lacks_secrets() const { return secrets.size() < submission.secrets().size(); }

  JobNumber number = 0;
  std::string id;
  // Its secrets are names without values. All that is large or private goes when the job ends.
  wire::Submission submission;
  std::map<std::string, std::string> secrets;
  absl::Time secrets_due;
  Timeouts timeouts;
  JobState state = JobState::kPending;
  // Its driver has been asked to save and stop.
  bool winding_down = false;
  absl::Time winding_down_since;
  // It is cancelled, and has lost no finished step by that.
  bool resumable = false;
  absl::Time submitted_by_wall;
  std::optional<absl::Time> started_by_wall;
  std::optional<absl::Time> ended_by_wall;

  std::string waiting_for;
  // As its driver has reported it.
  std::string driver_waits_for;
  // See scheduler/queue.h.
  int64_t overtaken_slots = 0;
  // Since when it has not fitted on the known nodes, and why.
  std::optional<absl::Time> unfit_since;
  std::vector<std::string> shortfalls;
  Placement placement;
  // Where it has slots or processes.
  std::set<std::string> nodes;

  ProcessId driver = 0;
  std::map<ProcessId, ProcessRecord> processes;
  // Those that are not gone, and of them, those that are not written off.
  int live_processes = 0;
  int awaited_processes = 0;
  std::optional<absl::Time> stopped_at;
  std::map<std::string, GangRecord> gangs;
  std::map<std::string, GroupRecord> groups;
  // By the id of the request.
  std::map<int64_t, PathCheck> path_checks;

  wire::Phase phase;
  absl::Time phase_since;
  int finished_steps = 0;
  int total_steps = 0;
  // The latest notes, and how many came before them.
  std::deque<wire::Note> notes;
  int64_t dropped_notes = 0;
  v1::History history;

  // The evidence, beside each process's vitals. It is dropped when the job ends.
  std::vector<Fault> faults;
  // The last error that each worker returned to the driver, which may yet handle it.
  std::map<ProcessId, Fault> returned_errors;
  std::map<std::string, NodeLoss> lost_nodes;
  std::map<ProcessId, wire::ProcessFindings> findings;
  std::optional<Inquest> inquest;

  absl::Time reviewed_at;
  absl::Time review_due;
  std::optional<Suspicion> suspicion;
  // When each wait was last told of.
  std::map<std::string, absl::Time> warned;

  Recovery recovery;
  Rescue rescue;

  std::string error_file;
  std::optional<v1::Error> error;
  // Whether the shell is through with writing it to that file.
  bool error_recorded = false;
  // At the time of the error.
  std::vector<v1::Wait> waits;
};

// What has changed, or been removed, since it was last stored.
struct Unsaved {
  bool empty() const { return nodes.empty() && jobs.empty() && submissions.empty(); }

  std::set<std::string> nodes;
  std::set<JobNumber> jobs;
  std::set<JobNumber> submissions;
};

struct ClusterState {
  ObserverClock clock;
  std::map<std::string, NodeRecord> nodes;
  std::map<JobNumber, JobRecord> jobs;
  // Of live processes only, so whatever comes from any other is dropped.
  std::map<ProcessId, JobNumber> job_of_process;
  absl::Time roll_call_due;
  // The last job number, process id, epoch or inquest given out.
  int64_t last_id = 0;
  // Set by whatever may have freed or added a slot, or brought a job that needs one.
  bool reschedule = false;
  Unsaved unsaved;
};

}  // namespace rankherd
