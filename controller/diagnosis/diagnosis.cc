#include "controller/diagnosis/diagnosis.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "common/actor_names.h"
#include "common/status.h"
#include "controller/diagnosis/faults.h"
#include "controller/diagnosis/mismatch.h"
#include "controller/diagnosis/stalls.h"

namespace rankherd {
namespace {

// A process counts toward a deadlock only after this long without progress. This is longer than the
// heartbeat period, which bounds how far apart in time two nodes' vitals are sampled.
constexpr absl::Duration kDeadlockStillness = absl::Milliseconds(400);

bool AnySilent(const WaitGraph& graph) {
  for (int index = 0; index < std::ssize(graph.processes()); ++index) {
    if (graph.process_state(index) == ProcessState::kSilent) return true;
  }
  return false;
}

std::string DefaultHint(const v1::Error& error, const JobRecord& job) {
  if (error.culprits().empty()) return "";
  if (error.kind() == v1::Error::OUT_OF_MEMORY) {
    const auto& hints = job.submission.memory_hints();
    const auto hint = hints.find(error.culprits(0).role());
    return hint != hints.end() ? hint->second
                               : "Lower that actor's memory use, or give its node more.";
  }
  return absl::StrCat("Read its log: `rankherd logs ", job.id, " --actor ",
                      LabelOf(error.culprits(0)), "`, or after `run`, logs/ in the run folder.");
}

void AddCulpritEvidence(v1::Error& error, const ProcessRecord& culprit, const JobRecord& job) {
  const auto add = [&](const std::string& name, const std::string& text) {
    if (!text.empty() && !error.evidence().fields().contains(name)) AddEvidence(error, name, text);
  };
  add("method", culprit.vitals.method());
  const auto found = job.findings.find(culprit.id);
  if (found == job.findings.end()) return;
  if (ProcessStateOf(culprit) != ProcessState::kIdle) add("stack", found->second.stack());
  if (error.kind() == v1::Error::WORKER_FROZEN || error.kind() == v1::Error::WORKER_HUNG)
    add("process_state", found->second.kernel_state());
  if (!found->second.ring().empty()) add("last_collective", DescribeRing(found->second).back());
}

// Lists the silent processes that are not culprits. Otherwise, a second frozen process would be
// killed without the user ever hearing of it.
void AddSilentBystanders(v1::Error& error, const Verdict& verdict, const JobRecord& job) {
  std::vector<std::string> lines;
  const std::set<const ProcessRecord*> culprits(verdict.culprits.begin(), verdict.culprits.end());
  for (const auto& [id, process] : job.processes) {
    if (lines.size() < 8 && ProcessStateOf(process) == ProcessState::kSilent &&
        !process.vitals.exiting() && !culprits.contains(&process))
      lines.push_back(absl::StrCat(Subject({&process}), " ", DescribeActivity(process)));
  }
  if (!lines.empty()) AddEvidence(error, "also_silent", lines);
}

void AddWitnessEvidence(v1::Error& error, const JobRecord& job) {
  std::map<std::string, Processes> by_stack;
  for (const auto& [id, findings] : job.findings) {
    const ProcessRecord& process = job.processes.at(id);
    if (!findings.stack().empty()) by_stack[findings.stack()].push_back(&process);
    if (findings.ring().empty()) continue;
    (*EvidenceObject(error, "collectives").mutable_fields())[LabelOf(ActorsOf(process).front())] =
        ToValue(DescribeRing(findings));
  }
  if (by_stack.size() > 1) {
    for (const auto& [stack, processes] : by_stack) {
      (*EvidenceObject(error, "stacks").mutable_fields())[Names(processes)].set_string_value(stack);
    }
  }
  if (!job.waits.empty()) AddEvidence(error, "waiting", DescribeWaits(job.waits));
}

}  // namespace

// The checks run in causal order: each kind of failure is looked for before the kinds that it can
// cause.
std::optional<Verdict> Diagnose(const JobRecord& job, const ObserverClock& clock) {
  if (auto verdict = FindLostNode(job)) return verdict;

  const WaitGraph graph(job);
  std::optional<Mismatch> mismatch = FindMismatch(graph);
  if (mismatch && mismatch->records_differ) return std::move(mismatch->verdict);

  const Fault* fault = LeadingFault(job);
  if (fault != nullptr && fault->standing != Fault::Standing::kLostConnection)
    return JudgeFault(job, *fault);

  if (auto verdict = FindFrozen(job, graph)) return verdict;

  std::optional<Verdict> network;
  if (fault != nullptr) {
    network = JudgeFault(job, *fault);
  } else {
    if (mismatch) return std::move(mismatch->verdict);
    // Every process in the cycle must have been unchanged since the nodes were queried. That proves
    // that the whole cycle existed at one moment.
    const absl::Time asked = job.inquest ? job.inquest->asked.value_or(clock.now()) : clock.now();
    const absl::Duration stillness = std::max(kDeadlockStillness, clock.now() - asked);
    if (auto verdict = FindDeadlock(graph, stillness, job.timeouts.progress)) return verdict;
    if (auto verdict = FindHung(job, graph)) return verdict;
    network = FindNetworkStall(job, graph);
  }
  // A process that is freezing or dying looks like a network fault to its peers, so the network is
  // not blamed while any process is silent.
  return network && !AnySilent(graph) ? network : std::nullopt;
}

v1::Error CompleteError(Verdict verdict, const JobRecord& job) {
  if (verdict.inquiry.probes) AddNetworkEvidence(verdict, job);
  v1::Error& error = verdict.error;
  error.set_step(job.phase.step());
  error.set_phase(job.phase.name());
  if (error.hint().empty()) error.set_hint(DefaultHint(error, job));
  if (error.kind() != v1::Error::INVALID_JOB) {
    if (!verdict.culprits.empty()) AddCulpritEvidence(error, *verdict.culprits.front(), job);
    AddSilentBystanders(error, verdict, job);
    AddWitnessEvidence(error, job);
  }

  absl::flat_hash_set<std::pair<std::string_view, int>> culprits;
  for (const v1::ActorRef& culprit : error.culprits())
    culprits.emplace(culprit.role(), culprit.rank());
  for (const auto& [id, process] : job.processes) {
    for (v1::ActorRef& actor : ActorsOf(process)) {
      if (!culprits.contains({actor.role(), actor.rank()}))
        *error.add_affected() = std::move(actor);
    }
  }
  return std::move(error);
}

}  // namespace rankherd
