// The part of the controller's state that outlasts a restart, as messages.
//
// It is all that cannot be learnt again from the agents, apart from secrets. Since a node's record
// holds its link's counts and its unconfirmed commands, an agent and a restarted controller repeat
// what the other lacks, and every message still takes effect exactly once.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "controller/core/state.h"
#include "rankherd/stored/controller.pb.h"

namespace rankherd {

// An empty value stands for a record that is to be removed.
struct Records {
  std::map<std::string, std::optional<stored::Node>> nodes;
  std::map<JobNumber, std::optional<stored::Job>> jobs;
  // Apart from its job, as it is large and hardly ever changes.
  std::map<JobNumber, std::optional<wire::Submission>> submissions;
  int64_t last_id = 0;
};

Records RecordsOf(const ClusterState& state, const Unsaved& which);

// Apply the event Restarted to the result. DATA_LOSS if the records do not fit together.
absl::StatusOr<ClusterState> Restore(const Records& records);

Timeouts TimeoutsOf(const wire::Submission& submission);

}  // namespace rankherd
