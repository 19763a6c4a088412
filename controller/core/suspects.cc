// This file warns a job's user about stalled processes, long before the stall becomes an error.

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/actor_names.h"
#include "controller/core/history.h"
#include "controller/core/transition.h"
#include "controller/core/views.h"
#include "controller/diagnosis/activity.h"

namespace rankherd {
namespace {

constexpr absl::Duration kStackTimeout = absl::Seconds(2);
// The least time between warnings about one wait, which may recur in every step, as with a slow
// reward function.
constexpr absl::Duration kWarningPeriod = absl::Minutes(1);
constexpr size_t kMaxStacks = 8;
constexpr size_t kShownFrames = 8;

// Returns the processes that are suspected of stalling. If there are none, but no busy worker has
// made progress for kLongWait, returns all busy workers, which may be waiting for each other.
Processes StalledProcesses(const JobRecord& job) {
  Processes suspects;
  Processes waiters;
  bool any_advances = false;
  for (const auto& [id, process] : job.processes) {
    if (IsSuspect(process)) suspects.push_back(&process);
    const ProcessState process_state = ProcessStateOf(process);
    if (process.is_driver() || process_state == ProcessState::kIdle ||
        process_state == ProcessState::kDead)
      continue;
    waiters.push_back(&process);
    any_advances |= TimeSinceProgress(process) < kLongWait;
  }
  return suspects.empty() && !any_advances ? waiters : suspects;
}

void AskForStacks(Transition& transition, JobRecord& job, const Processes& suspects) {
  Suspicion suspicion = {.id = ++transition.state.last_id, .asked = transition.now()};
  std::map<std::string, wire::AgentCommand> by_node;
  for (const ProcessRecord* suspect : suspects) {
    job.processes.at(suspect->id).suspected = true;
    suspicion.suspects.push_back(suspect->id);
    if (suspicion.suspects.size() > kMaxStacks) continue;
    wire::Examine& request = *by_node[suspect->seat.node].mutable_examine();
    request.set_id(suspicion.id);
    request.set_stacks(true);
    request.add_processes(suspect->id);
    request.add_witnesses(suspect->id);
  }
  for (auto& [node, command] : by_node) transition.Command(node, std::move(command));
  job.suspicion = std::move(suspicion);
}

void Warn(Transition& transition, JobRecord& job, const Processes& suspects) {
  const ProcessRecord& first = *suspects.front();
  const std::string label = LabelOf(ActingActor(first));
  std::erase_if(job.warned, [&](const auto& entry) {
    return transition.now() - entry.second >= kWarningPeriod;
  });
  const std::string wait = absl::StrCat(label, first.vitals.method(), first.vitals.declared());
  if (!job.warned.try_emplace(wait, transition.now()).second) return;
  std::string text = absl::StrCat("warning: ", label, " ", DescribeActivity(first));
  if (suspects.size() > 1)
    absl::StrAppend(&text, ", and ", Names({suspects.begin() + 1, suspects.end()}), " also waits");
  absl::StrAppend(&text, "; `rankherd stacks ", job.id, "` shows where");
  std::vector<std::string_view> frames = absl::StrSplit(first.stack, '\n', absl::SkipEmpty());
  frames.resize(std::min(frames.size(), kShownFrames));
  for (const std::string_view frame : frames) absl::StrAppend(&text, "\n", frame);
  AddNote(job, text);
  transition.Changed(job);
}

}  // namespace

void WarnOfSuspects(Transition& transition, JobRecord& job) {
  // Warnings start only when some process has been running for a while. When a suspended job is
  // resumed, the processes that get SIGCONT last would otherwise look stalled.
  const auto has_run = [](const auto& entry) {
    return absl::Milliseconds(entry.second.vitals.running_ms()) >= kSuspectAfter;
  };
  if (job.processes.size() > 1 && std::ranges::none_of(job.processes, has_run)) return;
  Processes still = StalledProcesses(job);
  const std::set<const ProcessRecord*> is_still(still.begin(), still.end());
  for (auto& [id, process] : job.processes) {
    if (is_still.contains(&process)) continue;
    process.suspected = false;
    process.stack.clear();
  }
  if (!job.suspicion) {
    std::erase_if(still, [](const ProcessRecord* process) { return process->suspected; });
    if (!still.empty()) AskForStacks(transition, job, still);
    return;
  }
  if (!job.suspicion->answered && transition.now() < job.suspicion->asked + kStackTimeout) return;
  const std::set<ProcessId> asked(job.suspicion->suspects.begin(), job.suspicion->suspects.end());
  job.suspicion.reset();
  std::erase_if(still, [&](const ProcessRecord* process) { return !asked.contains(process->id); });
  if (!still.empty()) Warn(transition, job, still);
}

void HandleStacks(JobRecord& job, const wire::Findings& findings) {
  if (!job.suspicion || job.suspicion->id != findings.id()) return;
  for (const wire::ProcessFindings& found : findings.processes()) {
    const auto process = job.processes.find(found.vitals().process());
    if (process == job.processes.end()) continue;
    process->second.stack =
        found.stack().empty() ? "no stack; its state is " + found.kernel_state() : found.stack();
    job.suspicion->answered |= process->first == job.suspicion->suspects.front();
  }
}

}  // namespace rankherd
