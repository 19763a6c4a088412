// The controller's state machine: (state, event, now) -> commands. It has no thread, clock or I/O.
#pragma once

#include <string>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "controller/core/state.h"

namespace rankherd {

// One agent, for as long as it keeps its processes. That may span many connections.
struct AgentId {
  auto operator<=>(const AgentId&) const = default;

  std::string node;
  int64_t incarnation = 0;
};

// An agent has connected: a new one, or one that goes on after it lost its stream.
struct NodeJoined {
  wire::NodeOffer offer;
};
// These may be lost, late or repeated.
struct FromAgent {
  AgentId agent;
  wire::AgentMessage message;
};
// Its stream has closed. It has until `timeouts.node` to open another.
struct AgentDisconnected {
  AgentId agent;
};
// It is known to be gone, with its processes.
struct AgentLeft {
  AgentId agent;
};
// Once more with the same id, it only brings the secrets again.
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
};
// A Commands::AppendError has been carried out, or given up.
struct ErrorRecorded {
  JobNumber job;
  absl::Status outcome = {};
};
// The first event for a state that was restored.
struct Restarted {
  // The time that agents get to find the controller again, before their timeouts begin.
  absl::Duration grace;
};
// Due every kTickPeriod.
struct Tick {};

using Event = std::variant<NodeJoined, FromAgent, AgentDisconnected, AgentLeft, JobSubmitted,
                           JobCancelled, NodeDrained, ErrorRecorded, Restarted, Tick>;

// Only `log` may be carried out before the changes to the state have been stored.
struct Commands {
  struct ToAgent {
    AgentId agent;
    wire::AgentCommand command;
  };
  // For an error that has `recovery`, only that is added to the line that it already has.
  struct AppendError {
    JobNumber job = 0;
    std::string file;
    v1::Error error;
    // If set, the file is written only while this job owns the run folder that it is in.
    std::string claimant = {};
  };

  std::vector<ToAgent> to_agents;
  // Such an agent is refused when it connects again, and then ends all of its processes.
  std::vector<AgentId> disconnect;
  std::vector<AppendError> errors;
  // The folders that settled jobs no longer need.
  std::vector<std::string> removals;
  std::vector<std::string> log;
};

inline constexpr absl::Duration kTickPeriod = absl::Milliseconds(20);
// Beyond either of these, the oldest settled jobs are forgotten.
inline constexpr int kMaxSettledJobs = 1000;
inline constexpr int kMaxSettledProcesses = 50'000;
inline constexpr int kMaxNodes = 10'000;
// Of all jobs that have not ended.
inline constexpr int kMaxOpenJobs = 1000;
inline constexpr int64_t kMaxOpenJobBytes = 256 << 20;

// These two must pass before the corresponding event is applied. An agent whose offer is a
// FAILED_PRECONDITION must end its processes, and offer a new incarnation.
absl::Status CheckOffer(const ClusterState& state, const wire::NodeOffer& offer);
absl::Status CheckSubmission(const ClusterState& state, const wire::Submission& submission);

// `now` is the wall's.
Commands Apply(ClusterState& state, const Event& event, absl::Time now);

}  // namespace rankherd
