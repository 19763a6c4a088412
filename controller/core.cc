#include "controller/core.h"

#include <algorithm>
#include <set>

#include "common/status.h"
#include "common/text.h"
#include "controller/diagnosis.h"
#include "controller/transition.h"
#include "controller/views.h"

namespace rankherd {
namespace {

constexpr size_t kMaxNotes = 1000;
constexpr int kMaxNodeSlots = 1024;

void EndJob(Transition& transition, JobRecord& job, JobState outcome) {
  if (job.ended()) return;
  job.state = outcome;
  job.waiting_for.clear();
  job.suspicion.reset();
  job.submission.clear_env();  // It may hold secrets.
  transition.commands.log.push_back(absl::StrCat("job ", job.id, " ", StateName(outcome)));
  for (const auto& [id, process] : job.processes) {
    if (process.gone) continue;
    wire::AgentCommand command;
    command.set_kill(id);
    transition.commands.to_agents.push_back({process.seat.node, std::move(command)});
  }
}

// The first error sticks.
void FailJob(Transition& transition, JobRecord& job, v1::Error error) {
  if (job.ended()) return;
  job.error = CompleteError(std::move(error), job, transition.now);
  if (!job.error_file.empty()) transition.commands.errors.push_back({job.error_file, *job.error});
  transition.commands.log.push_back(absl::StrCat("job ", job.id, ": ", job.error->summary()));
  EndJob(transition, job, JobState::kFailed);
}

std::vector<NodeCapacity> Capacities(const ClusterState& state) {
  std::vector<NodeCapacity> capacities;
  for (const auto& [name, node] : state.nodes) {
    if (!node.connected) continue;
    NodeCapacity& capacity = capacities.emplace_back();
    capacity.name = name;
    capacity.has_gpus = node.device == "cuda";
    capacity.slots = static_cast<int>(node.slots.size());
    for (int slot = 0; slot < capacity.slots; ++slot) {
      if (node.slots[slot] == 0) capacity.free_slots.push_back(slot);
    }
  }
  return capacities;
}

void StartJob(Transition& transition, JobRecord& job, Placement placement) {
  for (const std::vector<Seat>& gang : placement.gangs) {
    for (const Seat& seat : gang)
      transition.state.nodes.at(seat.node).slots[seat.slot] = job.number;
  }
  job.placement = std::move(placement);
  job.state = JobState::kRunning;
  job.waiting_for.clear();
  job.phase.set_name("startup");
  job.driver = transition.Launch(job, std::string(kDriverRole), 0, 1, job.submission.driver(),
                                 {.node = job.placement.home_node});
  transition.commands.log.push_back(absl::StrCat("job ", job.id, " RUNNING"));
}

// In order of submission, so that small jobs cannot starve a large one. A job that needs more
// nodes than there are holds nobody up.
void StartPendingJobs(Transition& transition) {
  const JobRecord* first_in_line = nullptr;
  for (auto& [number, job] : transition.state.jobs) {
    if (job.state != JobState::kPending) continue;
    Demand demand = {.device = job.submission.device(), .gang_sizes = {}};
    for (const auto& reservation : job.submission.reservations()) {
      demand.gang_sizes.push_back(reservation.slots());
    }
    auto result = Place(demand, Capacities(transition.state));
    if (const auto* refusal = std::get_if<NoPlacement>(&result)) {
      job.waiting_for = refusal->reason;
      if (refusal->fits_later && first_in_line == nullptr) first_in_line = &job;
    } else if (first_in_line != nullptr) {
      job.waiting_for = absl::StrCat("job ", first_in_line->id, ", which came first");
    } else {
      StartJob(transition, job, std::get<Placement>(std::move(result)));
    }
  }
}

// Frees what settled jobs hold, and gives it to those that wait.
void Reschedule(Transition& transition) {
  auto& jobs = transition.state.jobs;
  for (auto& [name, node] : transition.state.nodes) {
    for (JobNumber& holder : node.slots) {
      if (holder != 0 && jobs.at(holder).settled()) holder = 0;
    }
  }
  int settled = 0;
  for (auto job = jobs.end(); job != jobs.begin();) {
    --job;
    if (job->second.settled() && ++settled > kMaxSettledJobs) job = jobs.erase(job);
  }
  StartPendingJobs(transition);
}

void MarkGone(Transition& transition, JobRecord& job, ProcessId id) {
  job.processes.at(id).gone = true;
  --job.live_processes;
  transition.state.job_of_process.erase(id);
}

void AddNote(JobRecord& job, const wire::Note& note) {
  if (note.has_step()) {
    job.finished_steps = note.step().step();
    job.total_steps = note.step().total_steps();
  }
  job.notes.push_back(note);
  if (job.notes.size() > kMaxNotes) {
    job.notes.pop_front();
    ++job.dropped_notes;
  }
}

void HandleFault(Transition& transition, JobRecord& job, ProcessRecord& process,
                 const wire::Outcome& fault) {
  process.faulted = true;
  v1::Error error = DiagnoseFault(process, fault);
  if (!MayBeConsequence(fault)) {
    FailJob(transition, job, std::move(error));
  } else if (!job.suspicion) {
    job.suspicion = {std::move(error), transition.now + kSuspicionGrace};
  }
}

void HandleReport(Transition& transition, JobRecord& job, ProcessId id,
                  const wire::Report& report) {
  ProcessRecord& process = job.processes.at(id);
  switch (report.kind_case()) {
    case wire::Report::kRequest:
      HandleRequest(transition, job, id, report.request());
      break;
    case wire::Report::kListening:
      HandleListening(transition, job, process, report.listening());
      break;
    case wire::Report::kActivity:
      process.activity = report.activity();
      break;
    case wire::Report::kPhase:
      job.phase = report.phase();
      break;
    case wire::Report::kNote:
      AddNote(job, report.note());
      break;
    case wire::Report::kErrorFile:
      job.error_file = report.error_file();
      break;
    case wire::Report::kFault:
      HandleFault(transition, job, process, report.fault());
      break;
    case wire::Report::kSucceeded:
      if (job.suspicion) FailJob(transition, job, job.suspicion->error);
      EndJob(transition, job, JobState::kSucceeded);
      break;
    case wire::Report::KIND_NOT_SET:
      break;
  }
}

void Handle(Transition& transition, const wire::ProcessEvent& event) {
  const auto owner = transition.state.job_of_process.find(event.process());
  if (owner == transition.state.job_of_process.end()) return;
  JobRecord& job = transition.state.jobs.at(owner->second);
  ProcessRecord& process = job.processes.at(event.process());
  if (event.has_started_pid()) {
    process.pid = event.started_pid();
  } else if (event.has_exit()) {
    MarkGone(transition, job, event.process());
    if (!process.faulted) FailJob(transition, job, DiagnoseExit(process, event.exit()));
    if (job.settled()) Reschedule(transition);
  } else if (!job.ended()) {
    HandleReport(transition, job, event.process(), event.report());
  }
}

void Handle(Transition& transition, const NodeJoined& event) {
  const wire::NodeOffer& offer = event.offer;
  transition.state.nodes[offer.name()] = {.device = offer.device(),
                                          .slots = std::vector<JobNumber>(offer.slots())};
  transition.commands.log.push_back(absl::StrCat("node ", offer.name(), " joined with ",
                                                 Count(offer.slots(), offer.device() + " slot")));
  Reschedule(transition);
}

void Handle(Transition& transition, const NodeLost& event) {
  NodeRecord& node = transition.state.nodes.at(event.node);
  node.connected = false;
  transition.commands.log.push_back(absl::StrCat("node ", event.node, " is lost"));
  for (auto& [number, job] : transition.state.jobs) {
    if (job.settled()) continue;
    // A job that has only reserved slots there is hit too.
    bool hit = std::ranges::count(node.slots, number) > 0;
    for (const auto& [id, process] : job.processes) {
      if (process.gone || process.seat.node != event.node) continue;
      MarkGone(transition, job, id);
      hit = true;
    }
    if (hit) FailJob(transition, job, DiagnoseNodeLoss(job, event.node));
  }
  Reschedule(transition);
}

void Handle(Transition& transition, const JobSubmitted& event) {
  const JobNumber number = ++transition.state.last_id;
  JobRecord& job = transition.state.jobs[number];
  job.number = number;
  job.id = event.id;
  job.submission = event.submission;
  Reschedule(transition);
}

void Handle(Transition& transition, const JobCancelled& event) {
  EndJob(transition, transition.state.jobs.at(event.job), JobState::kCancelled);
  Reschedule(transition);
}

void Handle(Transition& transition, const Tick& /*event*/) {
  bool failed = false;
  for (auto& [number, job] : transition.state.jobs) {
    if (!job.suspicion || transition.now < job.suspicion->deadline) continue;
    FailJob(transition, job, job.suspicion->error);
    failed = true;
  }
  if (failed) Reschedule(transition);
}

}  // namespace

absl::Status CheckOffer(const ClusterState& state, const wire::NodeOffer& offer) {
  if (!IsPlainName(offer.name())) {
    return Invalid("a node's name has 1 to 100 letters, digits, '.', '_' or '-'");
  }
  if (offer.slots() < 0 || offer.slots() > kMaxNodeSlots) {
    return Invalid("a node offers 0 to ", kMaxNodeSlots, " slots");
  }
  const auto known = state.nodes.find(offer.name());
  if (known != state.nodes.end() && known->second.connected) {
    return Invalid("a node named '", offer.name(), "' is already connected; pass another --name");
  }
  return absl::OkStatus();
}

absl::Status CheckSubmission(const wire::Submission& submission) {
  if (submission.name().empty() || submission.driver().empty()) {
    return Invalid("a job needs a name and a driver");
  }
  std::set<std::string> gangs;
  for (const auto& reservation : submission.reservations()) {
    if (reservation.slots() < 1 || !gangs.insert(reservation.gang()).second) {
      return Invalid("gang '", reservation.gang(), "' must reserve at least one slot, once");
    }
  }
  return absl::OkStatus();
}

Commands Apply(ClusterState& state, const Event& event, absl::Time now) {
  Transition transition = {.state = state, .now = now};
  std::visit([&](const auto& specific) { Handle(transition, specific); }, event);
  return std::move(transition.commands);
}

}  // namespace rankherd
