// The controller's state machine: (state, event, now) -> commands. It has no thread, clock or I/O.
#pragma once

#include <string>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "controller/state.h"

namespace rankherd {

// One agent, for as long as it stays connected.
struct AgentId {
  auto operator<=>(const AgentId&) const = default;

  std::string node;
  int64_t incarnation = 0;
};

struct NodeJoined {
  wire::NodeOffer offer;
  // Never used before.
  int64_t incarnation = 0;
};
// These may be lost, late or repeated.
struct FromAgent {
  AgentId agent;
  wire::AgentMessage message;
};
struct AgentDisconnected {
  AgentId agent;
};
struct JobSubmitted {
  std::string id;
  wire::Submission submission;
};
struct JobCancelled {
  JobNumber job;
};
// Due every kTickPeriod.
struct Tick {};

using Event =
    std::variant<NodeJoined, FromAgent, AgentDisconnected, JobSubmitted, JobCancelled, Tick>;

struct Commands {
  struct ToAgent {
    AgentId agent;
    wire::AgentCommand command;
  };
  struct AppendError {
    JobNumber job = 0;
    std::string file;
    v1::Error error;
  };

  std::vector<ToAgent> to_agents;
  // An agent that loses its connection ends all of its processes.
  std::vector<AgentId> disconnect;
  std::vector<AppendError> errors;
  std::vector<std::string> log;
};

inline constexpr absl::Duration kTickPeriod = absl::Milliseconds(20);
// Older settled jobs are forgotten.
inline constexpr int kMaxSettledJobs = 1000;

// These two must pass before the corresponding event is applied.
absl::Status CheckOffer(const ClusterState& state, const wire::NodeOffer& offer);
absl::Status CheckSubmission(const wire::Submission& submission);

// `now` is the wall's.
Commands Apply(ClusterState& state, const Event& event, absl::Time now);

}  // namespace rankherd
