#include "controller/diagnosis/wait_graph.h"

#include <algorithm>
#include <numeric>
#include <span>
#include <tuple>

#include "absl/strings/str_cat.h"

namespace rankherd {
namespace {

constexpr std::string_view kForReplies = "replies";
constexpr std::string_view kForCalls = "calls";

}  // namespace

WaitGraph::WaitGraph(const JobRecord& job) {
  index_of_.reserve(job.processes.size());
  const auto add = [&](const ProcessRecord& process) {
    index_of_[process.id] = static_cast<int>(processes_.size());
    processes_.push_back(&process);
    process_states_.push_back(ProcessStateOf(process));
  };
  add(job.processes.at(job.driver));
  for (const auto& [id, process] : job.processes) {
    if (id != job.driver) add(process);
  }
  for (const auto& [name, group] : job.groups) group_of_epoch_[group.epoch] = &group;
  AddCollectives();
  AddControllerWaits(job);
}

Processes WaitGraph::At(const Indices& indices) const {
  Processes found;
  found.reserve(indices.size());
  for (const int index : indices) found.push_back(processes_[index]);
  return found;
}

WaitGraph::Indices WaitGraph::MembersOf(const wire::Lane& lane) const {
  const auto group = group_of_epoch_.find(lane.epoch());
  if (group == group_of_epoch_.end()) return {};
  const std::vector<ProcessId>& ids = group->second->members;
  Indices members;
  if (lane.from() == lane.to()) {
    for (const ProcessId id : ids) members.push_back(index_of_.at(id));
  } else if (std::min(lane.from(), lane.to()) >= 0 &&
             std::max(lane.from(), lane.to()) < std::ssize(ids)) {
    members = {index_of_.at(ids[lane.from()]), index_of_.at(ids[lane.to()])};
  }
  return members;
}

const wire::Lane* WaitGraph::ViewOf(int member, const wire::Lane& lane) const {
  for (const wire::Lane& view : processes_[member]->vitals.lanes()) {
    if (view.epoch() == lane.epoch() && view.from() == lane.from() && view.to() == lane.to())
      return &view;
  }
  return nullptr;
}

void WaitGraph::AddCollectives() {
  absl::flat_hash_map<std::tuple<int64_t, int, int, int64_t>, size_t> gate_of;
  for (int index = 0; index < std::ssize(processes_); ++index) {
    if (process_states_[index] != ProcessState::kInCollective) continue;
    for (const wire::Lane& lane : processes_[index]->vitals.lanes()) {
      if (!IsBlockedOn(lane)) continue;
      const auto [entry, is_new] = gate_of.try_emplace(
          {lane.epoch(), lane.from(), lane.to(), lane.reached()}, gates_.size());
      if (!is_new) {
        gates_[entry->second].waiters.push_back(index);
        continue;
      }
      Gate gate = {
          .name = rankherd::Describe(lane.oldest()), .is_collective = true, .waiters = {index}};
      for (const int member : MembersOf(lane)) {
        const wire::Lane* view = ViewOf(member, lane);
        if (view != nullptr && view->completed() >= lane.reached()) continue;
        // A rank that has entered the collective must also drive its progress. A stopped or busy
        // process hardly does that, so it counts as not having arrived.
        const bool attends = process_states_[member] == ProcessState::kInCollective ||
                             process_states_[member] == ProcessState::kIdle;
        if (view == nullptr || view->reached() < lane.reached() || !attends)
          gate.laggards.push_back(member);
      }
      gates_.push_back(std::move(gate));
    }
  }
}

void WaitGraph::AddControllerWaits(const JobRecord& job) {
  for (const auto& [name, group] : job.groups) {
    if (group.arrivals.empty()) continue;
    Gate gate = {.name = "the rendezvous of " + name};
    for (int rank = 0; rank < std::ssize(group.members); ++rank) {
      const int index = index_of_.at(group.members[rank]);
      if (!group.arrivals.contains(rank)) {
        gate.laggards.push_back(index);
      } else if (process_states_[index] == ProcessState::kAskingController) {
        gate.waiters.push_back(index);
      }
    }
    if (!gate.waiters.empty()) gates_.push_back(std::move(gate));
  }
  for (const auto& [name, gang] : job.gangs) {
    if (gang.starting == 0 || process_states_[kDriverIndex] != ProcessState::kAskingController)
      continue;
    Gate& gate =
        gates_.emplace_back(Gate{.name = "the start of gang " + name, .waiters = {kDriverIndex}});
    for (const ProcessId id : gang.processes) {
      if (job.processes.at(id).address.empty()) gate.laggards.push_back(index_of_.at(id));
    }
  }
}

bool WaitGraph::IsQuiet() const {
  int64_t calls = 0;
  int64_t replies = 0;
  for (const ProcessRecord* process : processes_) {
    const int sign = process->is_driver() ? 1 : -1;
    calls += sign * process->vitals.calls();
    replies += sign * process->vitals.replies();
  }
  return calls == 0 && replies == 0;
}

WaitGraph::Indices WaitGraph::BusyWorkers() const {
  Indices busy;
  for (int index = kDriverIndex + 1; index < std::ssize(processes_); ++index) {
    if (processes_[index]->vitals.calls() > processes_[index]->vitals.replies())
      busy.push_back(index);
  }
  return busy;
}

std::vector<v1::Wait> WaitGraph::Waits() const {
  constexpr size_t kMaxGates = 32;
  std::vector<v1::Wait> waits;
  const auto add = [&](const Indices& waiters, const Indices& awaited, std::string_view place) {
    v1::Wait& wait = waits.emplace_back();
    wait.set_waiters(Names(At(waiters)));
    wait.set_awaited(Names(At(awaited)));
    wait.set_place(place);
  };
  for (const Gate& gate : std::span(gates_).first(std::min(gates_.size(), kMaxGates)))
    add(gate.waiters, gate.laggards, gate.name);
  if (gates_.size() > kMaxGates) {
    Gate rest = {.name = absl::StrCat(gates_.size() - kMaxGates, " more")};
    for (const Gate& gate : std::span(gates_).subspan(kMaxGates)) {
      rest.waiters.insert(rest.waiters.end(), gate.waiters.begin(), gate.waiters.end());
      rest.laggards.insert(rest.laggards.end(), gate.laggards.begin(), gate.laggards.end());
    }
    for (Indices* indices : {&rest.waiters, &rest.laggards}) {
      std::ranges::sort(*indices);
      indices->erase(std::ranges::unique(*indices).begin(), indices->end());
    }
    add(rest.waiters, rest.laggards, rest.name);
  }
  const Indices busy = BusyWorkers();
  if (process_states_[kDriverIndex] == ProcessState::kAwaitingReplies) {
    add({kDriverIndex}, busy, kForReplies);
  } else if (busy.empty() && processes_.size() > 1 &&
             process_states_[kDriverIndex] != ProcessState::kAskingController) {
    Indices workers(processes_.size() - 1);
    std::iota(workers.begin(), workers.end(), kDriverIndex + 1);
    add(workers, {kDriverIndex}, kForCalls);
  }
  return waits;
}

std::vector<std::string> DescribeWaits(const std::vector<v1::Wait>& waits) {
  std::vector<std::string> lines;
  for (const v1::Wait& wait : waits) {
    const std::string& awaited = wait.awaited();
    const std::string_view ranks =
        std::string_view(wait.waiters()).substr(wait.waiters().find('/'));
    std::string line = absl::StrCat(wait.waiters(),
                                    ranks.find_first_of(",-") == ranks.npos ? " waits " : " wait ");
    if (wait.place() == kForReplies || wait.place() == kForCalls) {
      absl::StrAppend(&line, "for ", wait.place(), awaited.empty() ? "" : " from ", awaited);
    } else if (awaited.empty()) {
      absl::StrAppend(&line, "in ", wait.place(), ", which all have entered");
    } else {
      absl::StrAppend(&line, "for ", awaited, " in ", wait.place());
    }
    lines.push_back(std::move(line));
  }
  return lines;
}

}  // namespace rankherd
