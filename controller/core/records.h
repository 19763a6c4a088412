// This file converts the controller's durable state to and from protobuf records.
//
// The records hold everything that the agents cannot report again after a restart, except secrets.
// A node's record includes its connection's sequence numbers and unacknowledged commands. So an
// agent and a restarted controller can each resend what the other has missed, and every message
// still takes effect exactly once.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "controller/core/state.h"
#include "rankherd/stored/controller.pb.h"

namespace rankherd {

// A set of database records. An entry whose value is nullopt stands for a record to delete.
struct Records {
  std::map<std::string, std::optional<stored::Node>> nodes;
  std::map<JobNumber, std::optional<stored::Job>> jobs;
  // The parts of the jobs (see JobPart), keyed by the job's number, a slash and the part's name.
  std::map<std::string, std::optional<stored::Job>> parts;
  // A submission is stored separately from its job, because it is large and rarely changes.
  std::map<JobNumber, std::optional<wire::Submission>> submissions;
  int64_t last_id = 0;
};

Records RecordsOf(const ClusterState& state, const Unsaved& which);

// Rebuilds the state from stored records. Returns DATA_LOSS if the records are inconsistent. The
// caller must apply the Restarted event to the result before any other event.
absl::StatusOr<ClusterState> Restore(const Records& records);

Timeouts TimeoutsOf(const wire::Submission& submission);

}  // namespace rankherd
