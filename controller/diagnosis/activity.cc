#include "controller/diagnosis/activity.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/actor_names.h"
#include "common/text.h"

namespace rankherd {
namespace {

v1::ActorRef ActorIn(const ProcessRecord& process, const std::string& role) {
  v1::ActorRef actor;
  actor.set_role(role);
  actor.set_rank(process.rank);
  actor.set_node(process.seat.node);
  actor.set_pid(process.pid);
  return actor;
}

std::vector<v1::ActorRef> ActingActors(const Processes& processes) {
  std::vector<v1::ActorRef> actors;
  actors.reserve(processes.size());
  for (const ProcessRecord* process : processes) actors.push_back(ActingActor(*process));
  return actors;
}

std::string InMethod(const ProcessRecord& process) {
  const wire::Vitals& vitals = process.vitals;
  if (vitals.method().empty()) return "";
  return absl::StrCat(vitals.calls() == vitals.replies() ? ", idle after " : " in ",
                      vitals.method());
}

std::string DescribeRunning(const ProcessRecord& process) {
  const wire::Vitals& vitals = process.vitals;
  const std::string duration = Rounded(TimeSinceProgress(process));
  if (vitals.limit() != wire::Vitals::PROGRESS) {
    return absl::StrCat("has been ", vitals.declared(), " for ", duration);
  }
  if (TimeSinceProgress(process) < kSilentAfter) return "is advancing" + InMethod(process);
  std::string text = absl::StrCat("has made no progress for ", duration, InMethod(process));
  for (const wire::Lane& lane : vitals.lanes()) {
    if (!lane.on_stream() || lane.started() == lane.completed()) continue;
    return absl::StrCat(text, ": it has enqueued ", Describe(lane.oldest()),
                        ", and its device has not come that far");
  }
  return text;
}

}  // namespace

ProcessState ProcessStateOf(const ProcessRecord& process) {
  const wire::Vitals& vitals = process.vitals;
  if (!IsAlive(process)) return ProcessState::kDead;
  if (vitals.stopped_ms() > 0 || absl::Milliseconds(vitals.silent_ms()) >= kSilentAfter ||
      vitals.exiting())
    return ProcessState::kSilent;
  if (!vitals.awake() || (!process.is_driver() && process.address.empty()))
    return ProcessState::kStarting;
  if (!process.is_driver() && vitals.calls() == vitals.replies()) return ProcessState::kIdle;
  if (vitals.wait() == wire::Vitals::CONTROLLER) return ProcessState::kAskingController;
  // A driver that waits with no call outstanding waits for one of its own threads, such as the
  // generation service's, and so must make progress itself.
  if (vitals.wait() == wire::Vitals::REPLIES && vitals.calls() == vitals.replies())
    return ProcessState::kRunning;
  if (vitals.wait() != wire::Vitals::NONE) return ProcessState::kAwaitingReplies;
  return std::ranges::any_of(vitals.lanes(), IsBlockedOn) ? ProcessState::kInCollective
                                                          : ProcessState::kRunning;
}

bool IsSuspect(const ProcessRecord& process) {
  const wire::Vitals& vitals = process.vitals;
  const ProcessState process_state = ProcessStateOf(process);
  if (process_state == ProcessState::kSilent)
    return absl::Milliseconds(std::max(vitals.silent_ms(), vitals.stopped_ms())) >= kSuspectAfter;
  if (process_state != ProcessState::kRunning && process_state != ProcessState::kStarting)
    return false;
  const bool is_expected =
      process_state == ProcessState::kStarting || vitals.limit() != wire::Vitals::PROGRESS;
  return TimeSinceProgress(process) >= (is_expected ? kLongWait : kSuspectAfter);
}

bool IsSuspended(const JobRecord& job) {
  return job.processes.size() > 1 && job.faults.empty() && job.lost_nodes.empty() &&
         std::ranges::all_of(job.processes, [](const auto& entry) {
           return ProcessStateOf(entry.second) == ProcessState::kSilent;
         });
}

v1::ActorRef ActingActor(const ProcessRecord& process) {
  const bool known = std::ranges::count(process.roles, process.vitals.role()) > 0;
  return ActorIn(process, known                   ? process.vitals.role()
                          : process.roles.empty() ? process.gang
                                                  : process.roles.front());
}

std::vector<v1::ActorRef> ActorsOf(const ProcessRecord& process) {
  if (process.roles.empty()) return {ActorIn(process, process.gang)};
  std::vector<v1::ActorRef> actors;
  actors.reserve(process.roles.size());
  for (const std::string& role : process.roles) actors.push_back(ActorIn(process, role));
  return actors;
}

std::string Names(const Processes& processes) { return ListActors(ActingActors(processes)); }

std::string Subject(const Processes& processes) {
  const std::string names = ListActorsAndNodes(ActingActors(processes));
  if (processes.size() > 1) return names + ": each";
  return processes.front()->pid == 0 ? names
                                     : absl::StrCat(names, " (pid ", processes.front()->pid, ")");
}

std::string DescribeActivity(const ProcessRecord& process) {
  const wire::Vitals& vitals = process.vitals;
  switch (ProcessStateOf(process)) {
    case ProcessState::kDead:
      return process.exited ? "has ended" : "is beyond reach";
    case ProcessState::kSilent:
      if (vitals.stopped_ms() > 0) return "is stopped by a signal" + InMethod(process);
      return absl::StrCat(vitals.exiting() ? "has been exiting for " : "has had no heartbeat for ",
                          Rounded(absl::Milliseconds(vitals.silent_ms())), InMethod(process));
    case ProcessState::kStarting:
      return "has been starting for " + Rounded(TimeSinceProgress(process));
    case ProcessState::kRunning:
      return DescribeRunning(process);
    case ProcessState::kInCollective:
      return "waits in " + Describe(std::ranges::find_if(vitals.lanes(), IsBlockedOn)->oldest());
    case ProcessState::kAskingController:
      return process.is_driver() ? "waits for workers to start" : "waits for the rest of its group";
    case ProcessState::kAwaitingReplies:
      return "waits for replies";
    case ProcessState::kIdle:
      return "waits for a call";
  }
  return "";
}

std::string Describe(const wire::CollectiveRecord& record) {
  return absl::StrCat(record.operation(), " #", record.sequence(), " of ", record.group(),
                      record.label().empty() ? "" : absl::StrCat(" (", record.label(), ")"));
}

std::vector<std::string> DescribeRing(const wire::ProcessFindings& findings) {
  using Entry = wire::ProcessFindings::Entry;
  std::vector<std::string> lines;
  lines.reserve(findings.ring_size());
  for (const Entry& entry : findings.ring()) {
    const std::string& tensor = entry.record().tensor();
    lines.push_back(absl::StrCat(Describe(entry.record()), tensor.empty() ? "" : " with " + tensor,
                                 entry.stage() == Entry::COMPLETED  ? ": completed"
                                 : entry.stage() == Entry::ENQUEUED ? ": enqueued"
                                                                    : ": under way"));
  }
  return lines;
}

}  // namespace rankherd
