// This file answers read-only queries about the controller's state, for the CLI and the dashboard.
#pragma once

#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "controller/core/state.h"

namespace rankherd {

std::string_view StateName(JobState state);

// Returns the job with this id, or else the newest job with this name, or else NOT_FOUND.
absl::StatusOr<const JobRecord*> FindJob(const ClusterState& state, std::string_view id);

absl::StatusOr<const NodeRecord*> FindNode(const ClusterState& state, const std::string& name);

// Returns the process that hosts `actor`, which has the form ROLE/RANK, or NOT_FOUND.
absl::StatusOr<const ProcessRecord*> FindProcess(const JobRecord& job, std::string_view actor);

absl::StatusOr<v1::ClusterStatus> DescribeCluster(const ClusterState& state,
                                                  const wire::StatusRequest& request);

// Returns the data for a job's dashboard page. The error's `affected` list is left out, because it
// consists of all actors that are not culprits.
v1::JobDetail DescribeInDetail(const ClusterState& state, const JobRecord& job);

wire::JobUpdate UpdateSince(const JobRecord& job, int64_t next_note);

// Returns a request for each node, asking for the vitals of the job's live processes there. It also
// asks for the recent collectives of each process for which `is_witness` returns true.
std::map<std::string, wire::Examine> ExaminationsOf(const JobRecord& job,
                                                    absl::FunctionRef<bool(ProcessId)> is_witness);

// Returns the activity and stack trace of each live process. A process that is missing from
// `findings` is reported as being on a node that does not answer.
wire::Stacks DescribeStacks(const JobRecord& job,
                            const std::map<ProcessId, wire::ProcessFindings>& findings);

}  // namespace rankherd
