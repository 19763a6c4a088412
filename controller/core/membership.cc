// This file tracks cluster membership: agents joining and reconnecting, their heartbeats, and the
// loss of nodes.
#include <algorithm>

#include "common/status.h"
#include "common/text.h"
#include "controller/core/transition.h"

namespace rankherd {
namespace {

constexpr int kMaxNodeSlots = 1024;
constexpr size_t kMaxNodeLabels = 64;
// A node that has been silent for this long gets no new jobs. A new agent with the same name may
// then replace its agent, as happens after a reboot.
constexpr absl::Duration kNodeSilentAfter = absl::Seconds(2);
// Lost nodes are forgotten after this long, or their records would pile up in an elastic cluster.
constexpr absl::Duration kForgetLostAfter = absl::Hours(24);

// Records that the job has lost a node, and writes off the job's processes there. This also applies
// if the job has only reserved slots on the node.
void LoseNodeInJob(Transition& transition, JobRecord& job, const std::string& name,
                   bool disconnected) {
  const NodeRecord& node = transition.state.nodes.at(name);
  job.lost_nodes.try_emplace(
      name, NodeLoss{disconnected, transition.now() - node.last_heard, node.last_heard_by_wall});
  if (job.inquest) job.inquest->unanswered.erase(name);
  transition.ForgetAgent(job, name);
  job.review_due = transition.now();
  transition.Changed(job);
  for (auto& [id, process] : job.processes) {
    if (process.seat.node == name) transition.WriteOff(job, process);
  }
}

// Handles a node that has missed heartbeats. Each job gives up on the node after its own
// `timeouts.node`, and the cluster declares the node lost once no job is still waiting for it.
void HandleSilentNode(Transition& transition, const std::string& name, absl::Duration silence) {
  bool overdue = silence >= Timeouts().node;
  bool awaited = false;
  for (auto& [number, job] : transition.state.jobs) {
    if (job.settled() || !job.nodes.contains(name) || job.lost_nodes.contains(name)) continue;
    if (silence < job.timeouts.node) {
      awaited = true;
    } else {
      LoseNodeInJob(transition, job, name, transition.state.nodes.at(name).disconnected);
      overdue = true;
    }
  }
  if (overdue && !awaited) LoseNode(transition, name);
}

bool Resumes(const ClusterState& state, const wire::NodeOffer& offer) {
  const auto known = state.nodes.find(offer.name());
  return known != state.nodes.end() && !known->second.lost &&
         known->second.incarnation() == offer.incarnation() &&
         known->second.link.Continues(offer.receipt());
}

}  // namespace

absl::Status CheckOffer(const ClusterState& state, const wire::NodeOffer& offer) {
  if (!IsPlainName(offer.name())) {
    return Invalid("a node's name has 1 to 100 letters, digits, '.', '_' or '-'");
  }
  if (offer.slots() < 0 || offer.slots() > kMaxNodeSlots ||
      offer.labels().size() > kMaxNodeLabels) {
    return Invalid("a node has 0 to ", kMaxNodeSlots, " slots, and at most ", kMaxNodeLabels,
                   " labels");
  }
  if (Resumes(state, offer)) return absl::OkStatus();
  const auto known = state.nodes.find(offer.name());
  if (offer.resumes()) {
    // ABORTED means that the controller has already handled the loss of the node's jobs. After
    // FAILED_PRECONDITION the agent must still let its jobs save.
    return known != state.nodes.end() && known->second.lost
               ? absl::AbortedError("the controller has given this node up")
               : absl::FailedPreconditionError("the controller has lost its state");
  }
  if (known == state.nodes.end()) {
    return state.nodes.size() < kMaxNodes
               ? absl::OkStatus()
               : Invalid("the cluster already has ", kMaxNodes, " nodes");
  }
  if (!known->second.lost && !known->second.silent) {
    return absl::AlreadyExistsError(absl::StrCat("a node named '", offer.name(),
                                                 "' is already connected; pass another --name"));
  }
  return absl::OkStatus();
}

void HandleJoin(Transition& transition, const wire::NodeOffer& offer) {
  const std::string& name = offer.name();
  const bool resumes = Resumes(transition.state, offer);
  const auto [entry, is_new] = transition.state.nodes.try_emplace(name);
  NodeRecord& node = entry->second;
  if (!resumes) {
    if (!is_new && !node.lost) LoseNode(transition, name);
    node = {.offer = offer,
            .drained = node.drained,
            .evacuated = node.evacuated,
            .slots = std::vector<JobNumber>(offer.slots()),
            .last_heard = {},
            .last_heard_by_wall = {}};
    node.offer.clear_receipt();
    node.offer.clear_secrets();
    transition.Changed(node);
  }
  node.last_heard = transition.now();
  node.last_heard_by_wall = transition.wall;
  node.silent = node.disconnected = false;
  node.holds_secrets_of.clear();
  RecoverSecrets(transition, node, offer.secrets());
  transition.state.reschedule = true;
  transition.commands.log.push_back(
      {LogLevel::kInfo,
       absl::StrCat("node ", name,
                    resumes ? " is back"
                            : " joined with " + Count(offer.slots(), offer.device() + " slot"))});

  wire::AgentCommand welcome;
  welcome.set_welcome(true);
  transition.Transmit(name, std::move(welcome));
  node.link.Confirm(offer.receipt());
  for (const wire::AgentCommand& again : node.link.unconfirmed()) transition.Transmit(name, again);
}

void LoseNode(Transition& transition, const std::string& name) {
  NodeRecord& node = transition.state.nodes.at(name);
  node.lost = true;
  node.returning = false;
  node.link = {};
  transition.Changed(node);
  transition.commands.disconnect.push_back({name, node.incarnation()});
  transition.commands.log.push_back({LogLevel::kWarning, absl::StrCat("node ", name, " is lost")});
  for (auto& [number, job] : transition.state.jobs) {
    transition.ForgetAgent(job, name);
    if ((job.settled() && job.live_processes == 0) || !job.nodes.contains(name)) continue;
    LoseNodeInJob(transition, job, name, /*disconnected=*/true);
    for (auto& [id, process] : job.processes) {
      if (process.seat.node == name) transition.MarkGone(job, process);
    }
  }
  transition.state.reschedule = true;
}

void CheckHeartbeats(Transition& transition) {
  ClusterState& state = transition.state;
  for (auto& [name, node] : state.nodes) {
    if (node.lost) continue;
    const absl::Duration silence = transition.now() - node.last_heard;
    const bool silent =
        silence >= kNodeSilentAfter || node.disconnected || (node.silent && node.returning);
    state.reschedule |= std::exchange(node.silent, silent) != silent;
    if (silence >= kShortestTimeout) HandleSilentNode(transition, name, silence);
  }
  std::erase_if(state.nodes, [&](const auto& entry) {
    const NodeRecord& node = entry.second;
    const bool forgotten =
        node.lost && !node.drained && transition.now() - node.last_heard >= kForgetLostAfter;
    if (forgotten) transition.Changed(node);
    return forgotten;
  });
}

}  // namespace rankherd
