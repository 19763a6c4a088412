// The controller's state machine: (state, event, now) -> commands. It has no thread, clock or I/O.
#pragma once

#include <string>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "controller/state.h"

namespace rankherd {

struct NodeJoined {
  wire::NodeOffer offer;
};
struct NodeLost {
  std::string node;
};
struct JobSubmitted {
  std::string id;
  wire::Submission submission;
};
struct JobCancelled {
  JobNumber job;
};
struct Tick {};

using Event =
    std::variant<NodeJoined, NodeLost, JobSubmitted, JobCancelled, wire::ProcessEvent, Tick>;

struct Commands {
  struct ToAgent {
    std::string node;
    wire::AgentCommand command;
  };
  struct AppendError {
    std::string file;
    v1::Error error;
  };

  std::vector<ToAgent> to_agents;
  std::vector<AppendError> errors;
  std::vector<std::string> log;
};

// How long an error that looks like a consequence waits for its cause to be reported.
inline constexpr absl::Duration kSuspicionGrace = absl::Milliseconds(500);
// Older settled jobs are forgotten.
inline constexpr int kMaxSettledJobs = 1000;

// These two must pass before the corresponding event is applied.
absl::Status CheckOffer(const ClusterState& state, const wire::NodeOffer& offer);
absl::Status CheckSubmission(const wire::Submission& submission);

Commands Apply(ClusterState& state, const Event& event, absl::Time now);

}  // namespace rankherd
