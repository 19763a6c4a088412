#include "controller/diagnosis/stalls.h"

#include <algorithm>
#include <limits>
#include <ranges>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_join.h"
#include "common/status.h"
#include "common/text.h"

namespace rankherd {
namespace {

// When one process times out, others that have used this fraction of their timeout are blamed too.
// Ranks that stalled together have slightly different timers.
constexpr double kNearlyOverdue = 0.9;

// `share_used` returns the fraction of its timeout that a process has used. If any process has
// timed out, this returns all that have nearly or fully timed out. Otherwise it returns none.
Processes Overdue(const WaitGraph& graph,
                  absl::FunctionRef<double(const ProcessRecord&, ProcessState)> share_used) {
  Processes nearly;
  bool any = false;
  for (int index = 0; index < std::ssize(graph.processes()); ++index) {
    const double share = share_used(*graph.processes()[index], graph.process_state(index));
    if (share >= kNearlyOverdue) nearly.push_back(graph.processes()[index]);
    any |= share >= 1;
  }
  return any ? nearly : Processes();
}

struct Deadline {
  absl::Duration length;
  std::string_view name;
};

Deadline DeadlineOf(const ProcessRecord& process, ProcessState process_state,
                    const Timeouts& timeouts) {
  const wire::Vitals::Limit limit =
      process_state == ProcessState::kStarting ? wire::Vitals::STARTUP : process.vitals.limit();
  if (limit == wire::Vitals::IO) return {timeouts.io, "timeouts.io"};
  if (limit == wire::Vitals::STARTUP) return {timeouts.startup, "timeouts.startup"};
  if (limit == wire::Vitals::OWN) {
    return {std::max(absl::Milliseconds(process.vitals.own_limit_ms()), timeouts.progress),
            "the limit of that wait"};
  }
  return {timeouts.progress, "timeouts.progress"};
}

Verdict NetworkStall(std::string_view summary) {
  return {.error = MakeError(
              v1::Error::NETWORK_FAULT, summary,
              "Check the links and firewalls between these nodes. UCX_LOG_LEVEL=info or "
              "NCCL_DEBUG=INFO under `env` logs the transports. If the transfer is only slow, "
              "raise timeouts.progress."),
          .inquiry = {.stacks = true, .probes = true}};
}

absl::Duration LeastTimeSinceProgress(const Processes& processes) {
  absl::Duration least = absl::InfiniteDuration();
  for (const ProcessRecord* process : processes)
    least = std::min(least, TimeSinceProgress(*process));
  return least;
}

std::optional<Verdict> FindStuckCollective(const WaitGraph& graph, const Timeouts& timeouts) {
  // A process that waits for a missing rank at any gate is not evidence against the network. On a
  // CUDA stream, a collective that waits for a rank also blocks the collectives queued behind it.
  std::vector<bool> has_excuse(graph.processes().size());
  for (const WaitGraph::Gate& gate : graph.gates()) {
    for (const int waiter : gate.waiters)
      has_excuse[waiter] = has_excuse[waiter] || !gate.laggards.empty();
  }
  for (const WaitGraph::Gate& gate : graph.gates()) {
    if (!gate.is_collective ||
        std::ranges::any_of(gate.waiters, [&](int waiter) { return has_excuse[waiter]; }))
      continue;
    const absl::Duration still = LeastTimeSinceProgress(graph.At(gate.waiters));
    if (still < timeouts.progress) continue;
    Verdict verdict = NetworkStall(absl::StrCat("all ranks have entered ", gate.name,
                                                ", and it has not moved for ", Rounded(still)));
    // Connecting a large group can be slow, and an actor's constructor has a longer timeout for
    // that. Until the longer timeout passes, the verdict needs a failed network probe.
    const ProcessRecord& first = *graph.processes()[gate.waiters.front()];
    verdict.inquiry.needs_broken_link =
        still < DeadlineOf(first, ProcessState::kInCollective, timeouts).length;
    verdict.inquiry.stacks = !verdict.inquiry.needs_broken_link;
    return verdict;
  }
  return std::nullopt;
}

// Finds a job in which every process has been waiting for `timeout`. This is the fallback for
// stalls that no other check explains, so that no job can hang forever.
std::optional<Verdict> FindStandstill(const WaitGraph& graph, absl::Duration timeout) {
  if (graph.process_state(kDriverIndex) != ProcessState::kAwaitingReplies ||
      (graph.IsQuiet() && graph.BusyWorkers().empty()))
    return std::nullopt;
  std::vector<bool> at_gate(graph.processes().size());
  for (const WaitGraph::Gate& gate : graph.gates()) {
    for (const int waiter : gate.waiters) at_gate[waiter] = true;
  }
  for (int index = 0; index < std::ssize(at_gate); ++index) {
    const ProcessRecord& process = *graph.processes()[index];
    if (process.vitals.wait() == wire::Vitals::POLLING) continue;
    const bool waits = index == kDriverIndex || at_gate[index] ||
                       graph.process_state(index) == ProcessState::kIdle;
    if (!waits || TimeSinceProgress(process) < timeout) return std::nullopt;
  }
  return NetworkStall(absl::StrCat(
      graph.IsQuiet() ? "every process has waited for another"
                      : "calls or replies between the driver and its workers have not arrived",
      " for ", Rounded(timeout)));
}

// Finds workers on other nodes that the driver's first call has not reached. This is checked early,
// because a connection to an address that drops packets takes a long time to fail.
std::optional<Verdict> FindUnreachedWorkers(const WaitGraph& graph) {
  constexpr absl::Duration kFirstCallTimeout = absl::Seconds(2);
  const ProcessRecord& driver = *graph.processes()[kDriverIndex];
  if (graph.process_state(kDriverIndex) != ProcessState::kAwaitingReplies ||
      TimeSinceProgress(driver) < kFirstCallTimeout || graph.IsQuiet())
    return std::nullopt;
  Processes unreached;
  for (int index = kDriverIndex + 1; index < std::ssize(graph.processes()); ++index) {
    const ProcessRecord* worker = graph.processes()[index];
    if (graph.process_state(index) == ProcessState::kIdle && worker->vitals.calls() == 0 &&
        worker->seat.node != driver.seat.node)
      unreached.push_back(worker);
  }
  if (unreached.empty()) return std::nullopt;
  Verdict verdict = NetworkStall("no call has reached " + Names(unreached));
  verdict.error.set_hint(
      "Check the firewalls between these nodes, and that address; `agent --address` sets it.");
  verdict.inquiry = {.probes = true, .needs_broken_link = true};
  return verdict;
}

// Returns a note that names the node's network interface, such as " (its interface eth0)" for the
// adapter "eth0 (10.0.0.1): up". Returns an empty string if the interface is unknown.
std::string InterfaceOf(const Inquest& inquest, const std::string& node) {
  const auto found = inquest.networks.find(node);
  if (found == inquest.networks.end() || found->second.adapters().empty()) return "";
  const std::string& adapter = found->second.adapters(0);
  const size_t end = adapter.find(" (");
  return end == std::string::npos ? ""
                                  : absl::StrCat(" (its interface ", adapter.substr(0, end), ")");
}

std::string TransportOf(const JobRecord& job) {
  if (job.groups.empty()) return "gRPC";
  std::string text =
      job.placement.on_gpus ? "NCCL for data, UCC over UCX for its checks" : "UCC over UCX";
  for (const char* name :
       {"UCX_TLS", "UCX_NET_DEVICES", "NCCL_NET", "NCCL_SOCKET_IFNAME", "NCCL_IB_HCA"}) {
    const auto value = job.submission.env().find(name);
    if (value != job.submission.env().end()) absl::StrAppend(&text, ", ", name, "=", value->second);
  }
  return text;
}

}  // namespace

std::optional<Verdict> FindLostNode(const JobRecord& job) {
  if (job.lost_nodes.empty()) return std::nullopt;
  const auto& [name, loss] = *job.lost_nodes.begin();
  const std::string summary = absl::StrCat(
      "the agent of node ", name,
      loss.disconnected ? " has disconnected" : " has not been heard for " + Rounded(loss.silence),
      job.lost_nodes.size() > 1
          ? absl::StrCat(", and ", job.lost_nodes.size() - 1, " more are lost")
          : "");
  Verdict verdict = {
      .error = MakeError(v1::Error::NODE_LOST, summary,
                         "Check that machine, its network, and its agent's output."),
      .inquiry = {.delay = absl::Milliseconds(100), .timeout = absl::Milliseconds(200)}};
  AddEvidence(verdict.error, "node", name);
  AddEvidence(verdict.error, "last_contact", Timestamp(loss.last_heard_by_wall));
  if (job.lost_nodes.size() > 1) {
    const auto names = std::views::keys(job.lost_nodes);
    AddEvidence(verdict.error, "nodes", std::vector<std::string>(names.begin(), names.end()));
  }
  for (const auto& [id, process] : job.processes) {
    if (job.lost_nodes.contains(process.seat.node)) verdict.BlameAll(process);
  }
  return verdict;
}

std::optional<Verdict> FindFrozen(const JobRecord& job, const WaitGraph& graph) {
  // If a job has only one process, stopping that process looks the same as suspending the job. So
  // such a process gets the whole of `timeouts.frozen`.
  const bool is_alone = graph.processes().size() == 1;
  int64_t running_ms = is_alone ? std::numeric_limits<int64_t>::max() : 0;
  for (const ProcessRecord* process : graph.processes()) {
    // A dead process shows that the job was not suspended, so it counts as having run throughout.
    running_ms = std::max(running_ms, IsAlive(*process) ? process->vitals.running_ms()
                                                        : std::numeric_limits<int64_t>::max());
  }
  const Processes frozen =
      Overdue(graph, [&](const ProcessRecord& process, ProcessState process_state) {
        if (process_state != ProcessState::kSilent) return 0.0;
        const auto share = [&](int64_t milliseconds, absl::Duration limit) {
          return absl::FDivDuration(absl::Milliseconds(std::min(milliseconds, running_ms)), limit);
        };
        return std::max(
            share(process.vitals.stopped_ms(), is_alone ? job.timeouts.frozen : kStoppedGrace),
            share(process.vitals.silent_ms(), job.timeouts.frozen));
      });
  if (frozen.empty()) return std::nullopt;
  Verdict verdict = {
      .error = MakeError(v1::Error::WORKER_FROZEN,
                         absl::StrCat(Subject(frozen), " ", DescribeActivity(*frozen.front())),
                         frozen.front()->vitals.stopped_ms() > 0
                             ? "Find who sent it SIGSTOP. A job may be suspended only as a whole."
                             : "None of its threads runs. Look for swapping, a debugger, or a hung "
                               "device or file system in that node's kernel log."),
      .inquiry = {.stacks = true}};
  for (const ProcessRecord* process : frozen) verdict.BlameAll(*process);
  return verdict;
}

std::optional<Verdict> FindHung(const JobRecord& job, const WaitGraph& graph) {
  const Processes hung =
      Overdue(graph, [&](const ProcessRecord& process, ProcessState process_state) {
        if (process_state != ProcessState::kRunning && process_state != ProcessState::kStarting)
          return 0.0;
        return absl::FDivDuration(TimeSinceProgress(process),
                                  DeadlineOf(process, process_state, job.timeouts).length);
      });
  if (hung.empty()) return std::nullopt;
  const ProcessRecord& first = *hung.front();
  Verdict verdict = {
      .error = MakeError(
          v1::Error::WORKER_HUNG, absl::StrCat(Subject(hung), " ", DescribeActivity(first)),
          absl::StrCat("Its stack shows where. If that may rightly take so long, raise ",
                       DeadlineOf(first, ProcessStateOf(first), job.timeouts).name, ".")),
      .inquiry = {.stacks = true}};
  for (const ProcessRecord* process : hung) verdict.BlameActing(*process);
  return verdict;
}

std::optional<Verdict> FindNetworkStall(const JobRecord& job, const WaitGraph& graph) {
  std::optional<Verdict> verdict = FindStuckCollective(graph, job.timeouts);
  if (!verdict) verdict = FindStandstill(graph, job.timeouts.progress);
  return verdict ? verdict : FindUnreachedWorkers(graph);
}

void AddNetworkEvidence(Verdict& verdict, const JobRecord& job) {
  constexpr size_t kMaxLines = 64;
  if (!job.inquest) return;
  std::set<std::pair<std::string, std::string>> pairs;
  std::vector<std::string> unreachable;
  for (const auto& [node, findings] : job.inquest->networks) {
    for (const wire::Findings::Unreachable& failed : findings.unreachable()) {
      pairs.insert(std::minmax(node, failed.peer().node()));
      if (unreachable.size() == kMaxLines) continue;
      unreachable.push_back(absl::StrCat(
          node, " cannot reach ", failed.peer().node(), " at ", failed.peer().address(),
          InterfaceOf(*job.inquest, failed.peer().node()), ": ", failed.cause()));
    }
  }
  std::map<std::string, int> broken_pairs;
  for (const auto& [one, other] : pairs) {
    ++broken_pairs[one];
    ++broken_pairs[other];
  }
  v1::Error& error = verdict.error;
  for (const auto& [node, findings] : job.inquest->networks) {
    auto& adapters = *EvidenceObject(error, "adapters").mutable_fields();
    if (adapters.size() < kMaxLines && (pairs.empty() || broken_pairs.contains(node))) {
      adapters[node] = ToValue({findings.adapters().begin(), findings.adapters().end()});
    }
  }
  AddEvidence(error, "transport", TransportOf(job));
  AddEvidence(error, "unreachable", unreachable);
  if (pairs.empty()) return;

  error.set_kind(v1::Error::NETWORK_FAULT);
  error.set_summary(absl::StrCat(unreachable.front(), "; ", error.summary()));
  error.clear_culprits();
  verdict.culprits.clear();
  // The nodes in the most broken pairs are blamed. A bad adapter puts its node in many pairs, while
  // a single bad link blames the nodes at both of its ends.
  const int most = std::ranges::max(std::views::values(broken_pairs));
  for (const auto& [id, process] : job.processes) {
    const auto count = broken_pairs.find(process.seat.node);
    if (count != broken_pairs.end() && count->second == most) verdict.BlameActing(process);
  }
}

}  // namespace rankherd
