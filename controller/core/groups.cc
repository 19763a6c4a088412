// This file builds collective groups, and runs the all-gathers with which their members exchange
// bootstrap data.
#include <algorithm>
#include <set>

#include "common/status.h"
#include "controller/core/transition.h"

namespace rankherd {
namespace {

// Every node needs the whole result of an all-gather. If that would make the controller send and
// store more than this, it sends the result to one agent, and the agents pass it on along a tree.
constexpr size_t kMaxRelayedBytes = 256 << 10;
constexpr size_t kAgentsPerParent = 8;

absl::StatusOr<std::vector<ProcessId>> MembersOf(const JobRecord& job,
                                                 const wire::CreateGroup& create) {
  std::vector<ProcessId> members;
  for (const auto& member : create.members()) {
    const auto gang = job.gangs.find(member.gang());
    if (gang == job.gangs.end() || member.rank() < 0 ||
        member.rank() >= std::ssize(gang->second.processes)) {
      return Refusal("group '", create.name(), "' names ", member.gang(), "/", member.rank(),
                     ", and there is no such worker");
    }
    members.push_back(gang->second.processes[member.rank()]);
  }
  if (members.empty() || std::set(members.begin(), members.end()).size() != members.size())
    return Refusal("group '", create.name(), "' must have members, each of them once");
  return members;
}

absl::StatusOr<int> RankInGroup(const JobRecord& job, const std::string& name, ProcessId process) {
  const auto group = job.groups.find(name);
  if (group == job.groups.end()) return Refusal("the driver has created no group '", name, "'");
  const std::vector<ProcessId>& members = group->second.members;
  const auto member = std::ranges::find(members, process);
  if (member == members.end()) return Refusal("this worker is not in group '", name, "'");
  return static_cast<int>(member - members.begin());
}

// Ends the group's all-gather, to which all members have contributed.
void FinishGather(Transition& transition, const JobRecord& job, GroupRecord& group) {
  wire::Gathered gathered;
  std::map<std::string, wire::AgentCommand> by_node;
  for (auto& [rank, arrival] : std::exchange(group.arrivals, {})) {
    gathered.add_data(std::move(arrival.data));
    const ProcessRecord& member = job.processes.at(group.members[rank]);
    (*by_node[member.seat.node].mutable_deliver()->mutable_requests())[member.id] = arrival.request;
  }
  const bool is_large = gathered.ByteSizeLong() * (by_node.size() - 1) > kMaxRelayedBytes;
  std::vector<std::string> served;
  for (auto& [node, command] : by_node) {
    wire::AgentCommand::Deliver& deliver = *command.mutable_deliver();
    if (is_large) {
      deliver.mutable_shared_as()->set_job(job.id);
      deliver.mutable_shared_as()->set_epoch(group.epoch);
      deliver.mutable_shared_as()->set_round(group.round);
    }
    if (is_large && !served.empty()) {
      *deliver.mutable_source() =
          AgentAddressOf(transition.state, job, served[(served.size() - 1) / kAgentsPerParent]);
      deliver.set_patience_ms(absl::ToInt64Milliseconds(job.timeouts.for_agents()));
    } else {
      *deliver.mutable_response()->mutable_gathered() = gathered;
    }
    served.push_back(node);
    transition.Command(node, std::move(command));
  }
  ++group.round;
}

}  // namespace

absl::Status CreateGroups(Transition& transition, JobRecord& job, const wire::Request& request) {
  for (const wire::CreateGroup& create : request.create_groups().groups()) {
    RH_ASSIGN(std::vector<ProcessId> members, MembersOf(job, create));
    // Building a group again starts a new epoch. Members that wait in the old one get an error.
    GroupRecord& group = job.groups[create.name()];
    for (const auto& [rank, arrival] : group.arrivals) {
      transition.Refuse(job, group.members[rank], arrival.request,
                        Refusal("group '", create.name(), "' has been built anew"));
    }
    group = {.epoch = ++transition.state.last_id, .members = std::move(members)};
    transition.ChangedGroup(job, create.name());
  }
  transition.Respond(job, job.driver, request.id());
  return absl::OkStatus();
}

absl::Status JoinGroup(Transition& transition, const JobRecord& job, ProcessId sender,
                       const wire::Request& request) {
  RH_ASSIGN(const int rank, RankInGroup(job, request.join_group(), sender));
  const GroupRecord& group = job.groups.at(request.join_group());
  wire::Response response;
  response.mutable_membership()->set_epoch(group.epoch);
  response.mutable_membership()->set_rank(rank);
  response.mutable_membership()->set_size(static_cast<int>(group.members.size()));
  transition.Respond(job, sender, request.id(), response);
  return absl::OkStatus();
}

absl::Status Contribute(Transition& transition, JobRecord& job, ProcessId sender,
                        const wire::Request& request) {
  const wire::Contribution& part = request.contribution();
  RH_ASSIGN(const int rank, RankInGroup(job, part.group(), sender));
  GroupRecord& group = job.groups.at(part.group());
  if (part.epoch() != group.epoch || part.round() != group.round || group.arrivals.contains(rank)) {
    return Refusal("group '", part.group(), "' is at epoch ", group.epoch, ", round ", group.round,
                   "; this message, of epoch ", part.epoch(), ", round ", part.round(),
                   ", is stale");
  }
  group.arrivals[rank] = {request.id(), part.data()};
  transition.ChangedGroup(job, part.group());
  if (group.arrivals.size() == group.members.size()) FinishGather(transition, job, group);
  return absl::OkStatus();
}

}  // namespace rankherd
