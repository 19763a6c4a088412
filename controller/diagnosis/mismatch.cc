#include "controller/diagnosis/mismatch.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_join.h"
#include "common/status.h"
#include "common/text.h"

namespace rankherd {
namespace {

using Gate = WaitGraph::Gate;
using Indices = WaitGraph::Indices;

// The time to wait for ranks that have not reached the collective, if they could still change which
// side is the minority.
constexpr absl::Duration kVotingPeriod = absl::Milliseconds(700);

// A set of ranks that all did the same thing at a mismatched collective or in a deadlock.
struct Side {
  Processes ranks = {};
  // What the ranks did. It is in the past tense, so that it fits one rank as well as several.
  std::string action = {};
  const wire::CollectiveRecord* record = nullptr;
};

std::string Entered(const wire::CollectiveRecord& record) {
  return absl::StrCat("entered ", Describe(record),
                      record.tensor().empty() ? "" : " with " + record.tensor());
}

std::string ReturnedWithout(const ProcessRecord& process) {
  const std::string& method = process.vitals.method();
  return method.empty() ? "had no call that could join"
                        : absl::StrCat("returned from ", method, " without joining");
}

std::string MajorityClause(const Side& majority, const Side& minority, int absent) {
  const std::string who = absent > 0 ? Names(majority.ranks)
                                     : absl::StrCat("the other ", majority.ranks.size(), " ranks");
  const bool only_tensors_differ = majority.record != nullptr && minority.record != nullptr &&
                                   Describe(*majority.record) == Describe(*minority.record) &&
                                   majority.record->tensor() != minority.record->tensor();
  return absl::StrCat(who, " ",
                      only_tensors_differ ? "have " + majority.record->tensor() : majority.action);
}

// Returns a verdict that blames every side except the largest, or all sides if there is a tie.
// `sides` must have at least two entries. `absent` counts the ranks that are on no side yet.
Verdict Vote(std::vector<Side> sides, int absent, std::string_view preamble = "") {
  constexpr size_t kSidesInSummary = 3;
  constexpr size_t kSidesInEvidence = 64;
  std::ranges::stable_sort(sides, {}, [](const Side& side) { return side.ranks.size(); });
  const int64_t lead = std::ssize(sides.back().ranks) - std::ssize(sides[sides.size() - 2].ranks);
  Verdict verdict = {
      .error = MakeError(v1::Error::COLLECTIVE_MISMATCH, "",
                         "Find what these ranks decide from their own data; `rankherd explain` "
                         "shows the collectives that each made before."),
      .inquiry = {.delay = lead > absent || absent == 0 ? absl::ZeroDuration() : kVotingPeriod,
                  .stacks = true}};
  std::vector<std::string> calls;
  for (const Side& side : sides) {
    if (calls.size() < kSidesInEvidence)
      calls.push_back(absl::StrCat(Names(side.ranks), " ", side.action));
    if (&side == &sides.back() && lead > 0) break;
    for (const ProcessRecord* rank : side.ranks) verdict.BlameActing(*rank);
  }
  std::vector<std::string> clauses(calls.begin(),
                                   calls.begin() + std::min(sides.size() - 1, kSidesInSummary));
  if (sides.size() - 1 > kSidesInSummary) clauses.emplace_back("and so on");
  clauses.push_back(lead > 0 ? MajorityClause(sides.back(), sides.front(), absent)
                             : absl::StrCat(Names(sides.back().ranks), " ", sides.back().action));
  if (absent > 0) clauses.push_back(absl::StrCat(Count(absent, "rank"), " had not come that far"));
  verdict.error.set_summary(absl::StrCat(preamble, absl::StrJoin(clauses, "; ")));
  AddEvidence(verdict.error, "calls", calls);
  return verdict;
}

// Checks the split sizes of an all-to-all whose other arguments match. Returns a verdict if some
// rank sends a peer a different number of bytes than that peer expects.
std::optional<Verdict> CompareParts(const WaitGraph& graph, const Indices& members,
                                    const wire::Lane& lane) {
  const int size = static_cast<int>(members.size());
  std::vector<const wire::Lane*> views(size);
  for (int rank = 0; rank < size; ++rank) {
    views[rank] = graph.ViewOf(members[rank], lane);
    if (views[rank] == nullptr || views[rank]->send_bytes_size() != size ||
        views[rank]->receive_bytes_size() != size)
      return std::nullopt;
  }
  const auto name = [&](int rank) { return Names({graph.processes()[members[rank]]}); };
  std::vector<int> disagreements(size);
  std::vector<std::string> calls;
  for (int from = 0; from < size; ++from) {
    for (int to = 0; to < size; ++to) {
      if (views[from]->send_bytes(to) == views[to]->receive_bytes(from)) continue;
      ++disagreements[from];
      ++disagreements[to];
      if (calls.size() == 64) continue;
      calls.push_back(absl::StrCat(name(from), " sends ",
                                   Count(views[from]->send_bytes(to), "byte"), " to ", name(to),
                                   ", which expects ", views[to]->receive_bytes(from)));
    }
  }
  if (calls.empty()) return std::nullopt;
  Verdict verdict = {
      .error = MakeError(v1::Error::COLLECTIVE_MISMATCH,
                         absl::StrCat("in ", Describe(lane.unagreed()), ", ", calls.front()),
                         "Each rank's counts to receive must be its peers' counts to send."),
      .inquiry = {.stacks = true}};
  const int most = std::ranges::max(disagreements);
  for (int rank = 0; rank < size; ++rank) {
    if (disagreements[rank] == most) verdict.BlameActing(*graph.processes()[members[rank]]);
  }
  AddEvidence(verdict.error, "calls", calls);
  return verdict;
}

// Compares what each member of the lane recorded for the collective `lane.unagreed()`, and returns
// the mismatch if there is one.
std::optional<Mismatch> Compare(const WaitGraph& graph, const wire::Lane& lane) {
  const int64_t sequence = lane.unagreed().sequence();
  const Indices members = graph.MembersOf(lane);
  std::map<uint64_t, Side> by_digest;
  std::map<std::string_view, int64_t> call_of_gang;
  Processes behind;
  int absent = static_cast<int>(members.size());
  for (const int member : members) {
    const ProcessRecord& process = *graph.processes()[member];
    const wire::Lane* view = graph.ViewOf(member, lane);
    if (view != nullptr && view->started() < sequence) behind.push_back(&process);
    if (view == nullptr || view->unagreed().sequence() != sequence) continue;
    Side& side = by_digest[view->unagreed().digest()];
    side.ranks.push_back(&process);
    side.record = &view->unagreed();
    --absent;
    // Only group collectives must be in the same gang call. A send may be received in a later call.
    if (lane.from() == lane.to() && side.record->call() != 0)
      call_of_gang[process.gang] = side.record->call();
  }
  Side returned;
  for (const ProcessRecord* process : behind) {
    const auto call = call_of_gang.find(process->gang);
    if (call == call_of_gang.end() || process->vitals.returned_call() < call->second) continue;
    returned.ranks.push_back(process);
    --absent;
  }
  if (by_digest.size() < 2 && (by_digest.empty() || returned.ranks.empty())) {
    std::optional<Verdict> verdict =
        lane.send_bytes().empty() ? std::nullopt : CompareParts(graph, members, lane);
    if (!verdict) return std::nullopt;
    return Mismatch{*std::move(verdict), true};
  }
  std::vector<Side> sides;
  if (!returned.ranks.empty()) {
    returned.action = ReturnedWithout(*returned.ranks.front());
    sides.push_back(std::move(returned));
  }
  for (auto& [digest, side] : by_digest) {
    side.action = Entered(*side.record);
    sides.push_back(std::move(side));
  }
  return Mismatch{Vote(std::move(sides), absent), by_digest.size() > 1};
}

// Reduces the wait-for graph, as in deadlock detection, and returns which processes were removed.
// `out` marks those that are removed at the start. A gate opens once all processes in its `from`
// list are removed. A process is removed once all gates with it in their `to` list are open, unless
// it is `pinned`.
std::vector<bool> ReduceWaitGraph(const std::vector<Gate>& gates, std::vector<bool> out,
                                  const std::vector<bool>& pinned, Indices Gate::* from,
                                  Indices Gate::* to) {
  std::vector<int> closed_gates(out.size());
  std::vector<size_t> holding(gates.size());
  std::vector<std::vector<size_t>> held_by(out.size());
  for (size_t gate = 0; gate < gates.size(); ++gate) {
    holding[gate] = (gates[gate].*from).size();
    for (const int process : gates[gate].*from) held_by[process].push_back(gate);
    for (const int process : gates[gate].*to) closed_gates[process] += holding[gate] > 0 ? 1 : 0;
  }
  Indices leaving;
  for (int process = 0; process < std::ssize(out); ++process) {
    if (closed_gates[process] == 0 && !pinned[process]) out[process] = true;
    if (out[process]) leaving.push_back(process);
  }
  for (size_t next = 0; next < leaving.size(); ++next) {
    for (const size_t gate : held_by[leaving[next]]) {
      if (--holding[gate] > 0) continue;
      for (const int process : gates[gate].*to) {
        if (--closed_gates[process] > 0 || out[process] || pinned[process]) continue;
        out[process] = true;
        leaving.push_back(process);
      }
    }
  }
  return out;
}

Processes Remaining(const WaitGraph& graph, const Indices& indices, const std::vector<bool>& out) {
  Processes remaining;
  for (const int index : indices) {
    if (!out[index]) remaining.push_back(graph.processes()[index]);
  }
  return remaining;
}

std::optional<Verdict> FindCycleOfWorkers(const WaitGraph& graph, const std::vector<bool>& moving) {
  const std::vector<bool> nobody(moving.size());
  const std::vector<bool> free =
      ReduceWaitGraph(graph.gates(), moving, nobody, &Gate::laggards, &Gate::waiters);
  if (std::ranges::count(free, false) == 0) return std::nullopt;
  // Reducing in the other direction removes processes that wait for the cycle but are not in it.
  const std::vector<bool> outside =
      ReduceWaitGraph(graph.gates(), free, nobody, &Gate::waiters, &Gate::laggards);
  std::vector<bool> counted(outside.size());
  std::vector<Side> sides;
  Indices needed;
  for (const Gate& gate : graph.gates()) {
    const Processes awaited = Remaining(graph, gate.laggards, outside);
    Processes waiters = Remaining(graph, gate.waiters, counted);
    if (awaited.empty() || waiters.empty() || Remaining(graph, gate.waiters, outside).empty())
      continue;
    for (const int waiter : gate.waiters) counted[waiter] = true;
    needed.insert(needed.end(), gate.laggards.begin(), gate.laggards.end());
    sides.push_back({std::move(waiters),
                     absl::StrCat("entered ", gate.name, ", which needs ", Names(awaited))});
  }
  if (sides.size() < 2) return std::nullopt;
  int absent = 0;
  for (const int laggard : needed) {
    absent += counted[laggard] ? 0 : 1;
    counted[laggard] = true;
  }
  return Vote(std::move(sides), absent, "a cycle of waits: ");
}

std::optional<Verdict> FindCycleThroughDriver(const WaitGraph& graph,
                                              const std::vector<bool>& moving) {
  std::vector<bool> idle(moving.size());
  for (int index = 0; index < std::ssize(idle); ++index)
    idle[index] = graph.process_state(index) == ProcessState::kIdle;
  const std::vector<bool> free =
      ReduceWaitGraph(graph.gates(), moving, idle, &Gate::laggards, &Gate::waiters);
  // If any busy worker can still finish, its reply may wake the driver, so there is no deadlock.
  if (std::ranges::any_of(graph.BusyWorkers(), [&](int worker) { return free[worker]; }))
    return std::nullopt;
  idle.flip();
  for (const Gate& gate : graph.gates()) {
    const Processes absentees = Remaining(graph, gate.laggards, idle);
    if (absentees.empty()) continue;
    return Vote({{absentees, ReturnedWithout(*absentees.front())},
                 {graph.At(gate.waiters), "entered " + gate.name}},
                static_cast<int>(gate.laggards.size() - absentees.size()));
  }
  return std::nullopt;
}

}  // namespace

std::optional<Mismatch> FindMismatch(const WaitGraph& graph) {
  absl::flat_hash_set<std::tuple<int64_t, int, int, int64_t>> compared;
  std::optional<Mismatch> found;
  for (const ProcessRecord* process : graph.processes()) {
    for (const wire::Lane& lane : process->vitals.lanes()) {
      if (!lane.has_unagreed() ||
          !compared.insert({lane.epoch(), lane.from(), lane.to(), lane.unagreed().sequence()})
               .second)
        continue;
      std::optional<Mismatch> mismatch = Compare(graph, lane);
      if (mismatch && mismatch->records_differ) return mismatch;
      if (!found) found = std::move(mismatch);
    }
  }
  return found;
}

std::optional<Verdict> FindDeadlock(const WaitGraph& graph, absl::Duration stillness,
                                    absl::Duration timeout) {
  if (graph.gates().empty()) return std::nullopt;
  const Processes& processes = graph.processes();
  std::vector<bool> moving(processes.size());
  absl::Duration workers_still = absl::InfiniteDuration();
  for (size_t index = 0; index < processes.size(); ++index) {
    moving[index] = TimeSinceProgress(*processes[index]) < stillness;
    if (index != kDriverIndex)
      workers_still = std::min(workers_still, TimeSinceProgress(*processes[index]));
  }
  std::optional<Verdict> verdict = FindCycleOfWorkers(graph, moving);
  const bool driver_is_stuck =
      graph.process_state(kDriverIndex) == ProcessState::kAwaitingReplies &&
      (workers_still >= timeout ||
       (processes[kDriverIndex]->vitals.wait() == wire::Vitals::REPLIES && !moving[kDriverIndex]));
  if (!verdict && driver_is_stuck && graph.IsQuiet())
    verdict = FindCycleThroughDriver(graph, moving);
  return verdict;
}

}  // namespace rankherd
