// This file declares the controller's state machine, which maps (state, event, now) to commands.
// The state machine has no threads, reads no clock and does no I/O.
#pragma once

#include <string>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "common/log.h"
#include "controller/core/state.h"

namespace rankherd {

// Identifies one incarnation of an agent. An incarnation lasts as long as the agent keeps its
// processes, and may span many connections.
struct AgentId {
  auto operator<=>(const AgentId&) const = default;

  std::string node;
  int64_t incarnation = 0;
};

// An agent has connected. It is either a new incarnation, or one that is reconnecting.
struct NodeJoined {
  wire::NodeOffer offer;
};
// A message has arrived from an agent. Messages may be lost, delayed or duplicated.
struct FromAgent {
  AgentId agent;
  wire::AgentMessage message;
};
// An agent's stream has closed. The agent has `timeouts.node` to reconnect before it is lost.
struct AgentDisconnected {
  AgentId agent;
};
// An agent is known to have exited, together with all of its processes.
struct AgentLeft {
  AgentId agent;
};
// A job has been submitted. The event is idempotent: a repeat with the same id only restores the
// job's secrets.
struct JobSubmitted {
  std::string id;
  wire::Submission submission;
};
struct JobCancelled {
  JobNumber job;
  bool save = false;
};
struct NodeDrained {
  std::string node;
  bool undo = false;
  bool move = false;
};
// The write that a Commands::AppendError requested has finished, failed or timed out.
struct ErrorRecorded {
  JobNumber job;
  absl::Status outcome = {};
};
// The controller has started. This must be the first event applied to a restored state.
struct Restarted {
  // The time that agents get to reconnect before their heartbeat timeouts start to run.
  absl::Duration grace;
};
// Time has passed. This event must be applied every kTickPeriod.
struct Tick {};

using Event = std::variant<NodeJoined, FromAgent, AgentDisconnected, AgentLeft, JobSubmitted,
                           JobCancelled, NodeDrained, ErrorRecorded, Restarted, Tick>;

// The side effects that an event calls for. All of them except `log` must wait until the event's
// changes to the state have been stored.
struct Commands {
  struct ToAgent {
    AgentId agent;
    wire::AgentCommand command;
  };
  // Appends an error to a job's error file. If the file already has the error, only the error's
  // `recovery` field, if it is set, is added to the existing line.
  struct AppendError {
    JobNumber job = 0;
    std::string file;
    v1::Error error;
    // A job id. If it is not empty, `file` is written only if that job still owns the run folder.
    std::string claimant = {};
  };

  std::vector<ToAgent> to_agents;
  // The agents to disconnect. They are rejected if they reconnect, and then kill their processes.
  std::vector<AgentId> disconnect;
  std::vector<AppendError> errors;
  // The temporary folders of settled jobs, which should be deleted.
  std::vector<std::string> removals;
  std::vector<LogEntry> log;
};

inline constexpr absl::Duration kTickPeriod = absl::Milliseconds(20);
// The oldest settled jobs are forgotten when there are more than kMaxSettledJobs of them, or when
// they have more than kMaxSettledProcesses process records in total.
inline constexpr int kMaxSettledJobs = 1000;
inline constexpr int kMaxSettledProcesses = 50'000;
inline constexpr int kMaxNodes = 10'000;
// The limits on the number of jobs that have not ended, and on their submissions' total size.
inline constexpr int kMaxOpenJobs = 1000;
inline constexpr int64_t kMaxOpenJobBytes = 256 << 20;

// NodeJoined may be applied only if CheckOffer() returns OK, and JobSubmitted only if
// CheckSubmission() does. If CheckOffer() returns FAILED_PRECONDITION or ABORTED, the agent must
// end its processes and register as a new incarnation.
absl::Status CheckOffer(const ClusterState& state, const wire::NodeOffer& offer);
absl::Status CheckSubmission(const ClusterState& state, const wire::Submission& submission);

// Applies `event` to `state`, and returns the side effects to carry out. `now` is wall-clock time.
Commands Apply(ClusterState& state, const Event& event, absl::Time now);

}  // namespace rankherd
