// Read-only answers from the controller's state.
#pragma once

#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "controller/state.h"

namespace rankherd {

std::string_view StateName(JobState state);

// By id, or else the latest job of that name.
absl::StatusOr<const JobRecord*> FindJob(const ClusterState& state, std::string_view id);

// `actor` is ROLE/RANK.
absl::StatusOr<const ProcessRecord*> FindProcess(const JobRecord& job, std::string_view actor);

// With one job, or with all if `job_id` is empty.
absl::StatusOr<v1::ClusterStatus> DescribeCluster(const ClusterState& state,
                                                  std::string_view job_id);

wire::JobUpdate UpdateSince(const JobRecord& job, int64_t next_note);

// For each process that is alive. `findings` has those whose agents have answered.
wire::Stacks DescribeStacks(const JobRecord& job,
                            const std::map<ProcessId, wire::ProcessFindings>& findings);

}  // namespace rankherd
