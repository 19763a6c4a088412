// This file confirms a tentative verdict and turns it into the job's error. It asks the job's
// agents for fresh evidence, and announces the verdict if that evidence gives the same diagnosis.
#include <algorithm>

#include "common/actor_names.h"
#include "common/status.h"
#include "controller/core/history.h"
#include "controller/core/transition.h"
#include "controller/core/views.h"
#include "controller/diagnosis/activity.h"
#include "controller/diagnosis/diagnosis.h"
#include "controller/diagnosis/stragglers.h"
#include "controller/diagnosis/wait_graph.h"

namespace rankherd {
namespace {

constexpr absl::Duration kReviewPeriod = absl::Milliseconds(200);
constexpr absl::Duration kProbePeriod = absl::Seconds(5);
// The most peers that one node probes. This bounds the connections that an inquest opens.
constexpr size_t kMaxProbedPeers = 16;

// Returns the processes to ask for stack traces and recent collectives. Culprits are chosen first,
// but get priority for only half of the places.
std::set<ProcessId> ChooseWitnesses(const JobRecord& job, const Verdict& verdict) {
  std::set<ProcessId> witnesses;
  for (const ProcessRecord* culprit : verdict.culprits) {
    if (witnesses.size() < kMaxWitnesses / 2) witnesses.insert(culprit->id);
  }
  for (const auto& [id, process] : job.processes) {
    if (witnesses.size() < kMaxWitnesses) witnesses.insert(id);
  }
  return witnesses;
}

// Makes each node probe the next few nodes in name order, at the address of one worker on each.
void AddProbes(const JobRecord& job, std::map<std::string, wire::Examine>& requests) {
  std::map<std::string, std::string> addresses;
  for (const auto& [id, process] : job.processes) {
    if (IsAlive(process) && !process.address.empty())
      addresses[process.seat.node] = process.address;
  }
  for (auto& [node, request] : requests) {
    auto peer = addresses.upper_bound(node);
    for (size_t i = 0; i < std::min(addresses.size(), kMaxProbedPeers); ++i, ++peer) {
      if (peer == addresses.end()) peer = addresses.begin();
      wire::Examine::Peer& probe = *request.add_peers();
      probe.set_node(peer->first);
      probe.set_address(peer->second);
    }
  }
}

void AskNodes(Transition& transition, const JobRecord& job, Inquest& inquest,
              const Verdict& verdict) {
  const Inquiry& inquiry = inquest.inquiry;
  inquest.asked = transition.now();
  inquest.witnesses = ChooseWitnesses(job, verdict);
  std::map<std::string, wire::Examine> requests =
      ExaminationsOf(job, [&](ProcessId id) { return inquest.witnesses.contains(id); });
  // Nodes without a live process are queried too, because a partitioned node may be the cause.
  for (const std::string& node : job.nodes) {
    if (!job.lost_nodes.contains(node)) requests.try_emplace(node);
  }
  if (inquiry.probes) AddProbes(job, requests);
  for (auto& [node, request] : requests) {
    request.set_id(inquest.id);
    request.set_stacks(inquiry.stacks);
    wire::AgentCommand command;
    *command.mutable_examine() = std::move(request);
    transition.Command(node, std::move(command));
    inquest.unanswered.insert(node);
  }
}

// Returns whether the inquest's next step is due. The first step is to query the nodes, and the
// second is to decide on their answers.
bool IsDue(const Inquest& inquest, const Timeouts& timeouts, absl::Time now) {
  if (!inquest.asked) return now >= inquest.opened + inquest.inquiry.delay;
  // The wait is capped a little above `timeouts.node`, by when a silent node has been declared
  // lost. A node that still sends heartbeats but has not answered by then is stuck.
  const absl::Duration timeout =
      std::min(inquest.inquiry.timeout, timeouts.node + absl::Seconds(3));
  return inquest.unanswered.empty() || now >= *inquest.asked + timeout;
}

void Announce(Transition& transition, JobRecord& job, Verdict verdict) {
  job.waits = WaitGraph(job).Waits();
  std::set<ProcessId> culprits;
  for (const ProcessRecord* culprit : verdict.culprits) culprits.insert(culprit->id);
  v1::Error error = CompleteError(std::move(verdict), job);
  if (!TryToRecover(transition, job, error, culprits))
    transition.FailJob(job, std::move(error), culprits);
}

// Updates what the user sees of a running job: what it waits for, its stragglers, and warnings
// about stalled processes.
void Observe(Transition& transition, JobRecord& job) {
  const absl::Time now = transition.now();
  const bool suspended = IsSuspended(job);
  job.waiting_for = suspended ? "its processes, which are all suspended, to be continued" : "";
  if (!suspended) {
    ChargeStragglers(job, job.reviewed_at, now);
    WarnOfSuspects(transition, job);
  }
  for (const std::string& node : job.nodes) {
    if (now - transition.state.nodes.at(node).last_heard >= kSuspectAfter && job.lost_nodes.empty())
      job.waiting_for = absl::StrCat("node ", node, ", whose agent is silent");
  }
  job.reviewed_at = now;
}

}  // namespace

void Review(Transition& transition, JobRecord& job) {
  const absl::Time now = transition.now();
  if (now < job.review_due && !(job.inquest && IsDue(*job.inquest, job.timeouts, now))) return;
  job.review_due = now + kReviewPeriod;
  // Until all nodes have sent vitals after a restart, only a lost node can be diagnosed reliably.
  const auto is_returning = [&](const std::string& node) {
    return transition.state.nodes.at(node).returning;
  };
  if (job.lost_nodes.empty() && std::ranges::any_of(job.nodes, is_returning)) {
    job.waiting_for = "its nodes to find the controller, which has started again";
    return;
  }
  Observe(transition, job);

  std::optional<Verdict> verdict = Diagnose(job, transition.state.clock);
  if (!verdict) {
    job.inquest.reset();
    return;
  }
  if (!job.inquest || job.inquest->kind != verdict->error.kind() ||
      job.inquest->inquiry != verdict->inquiry) {
    job.inquest = {.id = ++transition.state.last_id,
                   .kind = verdict->error.kind(),
                   .inquiry = verdict->inquiry,
                   .opened = now};
  }
  if (!IsDue(*job.inquest, job.timeouts, now)) return;
  Inquest& inquest = *job.inquest;
  const auto all_reached = [](const auto& entry) { return entry.second.unreachable().empty(); };
  if (!inquest.asked) {
    AskNodes(transition, job, inquest, *verdict);
  } else if (inquest.inquiry.needs_broken_link &&
             std::ranges::all_of(inquest.networks, all_reached)) {
    inquest = {.id = ++transition.state.last_id,
               .kind = inquest.kind,
               .inquiry = inquest.inquiry,
               .opened = now + kProbePeriod};
  } else {
    Announce(transition, job, *std::move(verdict));
  }
}

void HandleFindings(JobRecord& job, const std::string& node, const wire::Findings& findings) {
  if (!job.inquest) return;
  job.inquest->unanswered.erase(node);
  for (const wire::ProcessFindings& found : findings.processes()) {
    const auto process = job.processes.find(found.vitals().process());
    // The findings that came with a process's exit are final, so they are not overwritten.
    if (job.inquest->witnesses.contains(found.vitals().process()) && !process->second.exited) {
      job.findings[process->first] = found;
    }
  }
  wire::Findings& network = job.inquest->networks[node];
  *network.mutable_unreachable() = findings.unreachable();
  *network.mutable_adapters() = findings.adapters();
}

}  // namespace rankherd
