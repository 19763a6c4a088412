// Read-only answers from the controller's state.
#pragma once

#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "controller/core/state.h"

namespace rankherd {

google::protobuf::Timestamp StampOf(absl::Time wall);
absl::Time TimeOf(const google::protobuf::Timestamp& stamp);

std::string_view StateName(JobState state);

// By id, or else the latest job of that name.
absl::StatusOr<const JobRecord*> FindJob(const ClusterState& state, std::string_view id);

absl::StatusOr<const NodeRecord*> FindNode(const ClusterState& state, const std::string& name);

// `actor` is ROLE/RANK.
absl::StatusOr<const ProcessRecord*> FindProcess(const JobRecord& job, std::string_view actor);

absl::StatusOr<v1::ClusterStatus> DescribeCluster(const ClusterState& state,
                                                  const wire::StatusRequest& request);

// Its error lists only its culprits; all other actors are affected.
v1::JobDetail DescribeInDetail(const ClusterState& state, const JobRecord& job);

wire::JobUpdate UpdateSince(const JobRecord& job, int64_t next_note);

// By node, the requests for the vitals of all live processes, and the rings of some.
std::map<std::string, wire::Examine> ExaminationsOf(const JobRecord& job,
                                                    absl::FunctionRef<bool(ProcessId)> is_witness);

// For each process that is alive. `findings` has those whose agents have answered.
wire::Stacks DescribeStacks(const JobRecord& job,
                            const std::map<ProcessId, wire::ProcessFindings>& findings);

}  // namespace rankherd
