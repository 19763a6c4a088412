#include "controller/core/records.h"

#include <algorithm>
#include <array>

#include "common/status.h"
#include "controller/core/views.h"
#include "google/protobuf/util/time_util.h"

namespace rankherd {
namespace {

// Only this many recent notes are stored. A client that follows the job, and is further behind than
// this when the controller restarts, misses some lines.
constexpr int64_t kMaxStoredNotes = 100;

int64_t ToMillis(const std::optional<absl::Time>& wall) {
  return wall ? absl::ToUnixMillis(*wall) : 0;
}

std::optional<absl::Time> FromMillis(int64_t millis) {
  return millis == 0 ? std::nullopt : std::optional(absl::FromUnixMillis(millis));
}

template <class Range, class Field>
void AddAll(const Range& range, Field* field) {
  field->Add(range.begin(), range.end());
}

template <class Container, class Range>
Container CopyTo(const Range& range) {
  return Container(range.begin(), range.end());
}

stored::Seat Saved(const Seat& seat) {
  stored::Seat saved;
  saved.set_node(seat.node);
  saved.set_slot(seat.slot);
  return saved;
}

Seat Restored(const stored::Seat& saved) { return {saved.node(), saved.slot()}; }

stored::Node Saved(const NodeRecord& node) {
  stored::Node saved;
  *saved.mutable_offer() = node.offer;
  saved.set_lost(node.lost);
  saved.set_drained(node.drained);
  saved.set_evacuated(node.evacuated);
  AddAll(node.slots, saved.mutable_slots());
  saved.set_sent(node.link.Receipt().sent());
  saved.set_received(node.link.Receipt().received());
  AddAll(node.link.unconfirmed(), saved.mutable_unconfirmed());
  return saved;
}

NodeRecord Restored(const stored::Node& saved) {
  return {.offer = saved.offer(),
          .lost = saved.lost(),
          .drained = saved.drained(),
          .evacuated = saved.evacuated(),
          .slots = CopyTo<std::vector<JobNumber>>(saved.slots()),
          .link = {saved.sent(), saved.received(),
                   CopyTo<std::deque<wire::AgentCommand>>(saved.unconfirmed())},
          .last_heard = {},
          .last_heard_by_wall = {}};
}

stored::Process Saved(const ProcessRecord& process) {
  stored::Process saved;
  saved.set_id(process.id);
  saved.set_gang(process.gang);
  saved.set_rank(process.rank);
  *saved.mutable_seat() = Saved(process.seat);
  saved.set_pid(process.pid);
  saved.set_address(process.address);
  AddAll(process.roles, saved.mutable_roles());
  saved.set_concluded(process.concluded);
  saved.set_exited(process.exited);
  saved.set_written_off(process.written_off);
  saved.set_gone(process.gone);
  saved.set_dismissed(process.dismissed);
  saved.set_resetting(process.resetting);
  if (process.exited) *saved.mutable_vitals() = process.vitals;
  return saved;
}

ProcessRecord Restored(const stored::Process& saved) {
  return {.id = saved.id(),
          .gang = saved.gang(),
          .rank = saved.rank(),
          .seat = Restored(saved.seat()),
          .pid = saved.pid(),
          .address = saved.address(),
          .roles = CopyTo<std::vector<std::string>>(saved.roles()),
          .vitals = saved.vitals(),
          .concluded = saved.concluded(),
          .exited = saved.exited(),
          .written_off = saved.written_off(),
          .gone = saved.gone(),
          .dismissed = saved.dismissed(),
          .resetting = saved.resetting()};
}

stored::Gang Saved(const GangRecord& gang) {
  stored::Gang saved;
  AddAll(gang.processes, saved.mutable_processes());
  saved.set_device(gang.device);
  saved.set_request(gang.request);
  saved.set_starting(gang.starting);
  if (gang.max_restarts) saved.set_max_restarts(*gang.max_restarts);
  return saved;
}

GangRecord Restored(const stored::Gang& saved) {
  return {CopyTo<std::vector<ProcessId>>(saved.processes()), saved.device(), saved.request(),
          saved.starting(),
          saved.has_max_restarts() ? std::optional(saved.max_restarts()) : std::nullopt};
}

stored::Group Saved(const GroupRecord& group) {
  stored::Group saved;
  saved.set_epoch(group.epoch);
  AddAll(group.members, saved.mutable_members());
  saved.set_round(group.round);
  for (const auto& [rank, arrival] : group.arrivals) {
    stored::Group::Arrival& entry = (*saved.mutable_arrivals())[rank];
    entry.set_request(arrival.request);
    entry.set_data(arrival.data);
  }
  return saved;
}

GroupRecord Restored(const stored::Group& saved) {
  GroupRecord group = {saved.epoch(), CopyTo<std::vector<ProcessId>>(saved.members()),
                       saved.round()};
  for (const auto& [rank, arrival] : saved.arrivals())
    group.arrivals[rank] = {arrival.request(), arrival.data()};
  return group;
}

stored::PathCheck Saved(const PathCheck& check) {
  stored::PathCheck saved;
  AddAll(check.unanswered, saved.mutable_unanswered());
  saved.mutable_problems()->insert(check.problems.begin(), check.problems.end());
  return saved;
}

PathCheck Restored(const stored::PathCheck& saved) {
  return {CopyTo<std::set<std::string>>(saved.unanswered()),
          CopyTo<std::map<std::string, std::string>>(saved.problems())};
}

stored::Fault Saved(const Fault& fault) {
  stored::Fault saved;
  saved.set_process(fault.process);
  *saved.mutable_error() = fault.error;
  saved.set_predicate(fault.predicate);
  saved.set_standing(static_cast<int>(fault.standing));
  return saved;
}

Fault Restored(const stored::Fault& saved) {
  return {saved.process(), saved.error(), saved.predicate(),
          static_cast<Fault::Standing>(saved.standing())};
}

stored::NodeLoss Saved(const NodeLoss& loss) {
  stored::NodeLoss saved;
  saved.set_disconnected(loss.disconnected);
  saved.set_silence_ms(absl::ToInt64Milliseconds(loss.silence));
  saved.set_last_heard_unix_ms(ToMillis(loss.last_heard_by_wall));
  return saved;
}

NodeLoss Restored(const stored::NodeLoss& saved) {
  return {saved.disconnected(), absl::Milliseconds(saved.silence_ms()),
          absl::FromUnixMillis(saved.last_heard_unix_ms())};
}

stored::Recovery Saved(const Recovery& recovery) {
  stored::Recovery saved;
  saved.set_stage(static_cast<int>(recovery.stage));
  saved.set_attempt(recovery.attempt);
  saved.set_furthest_step(recovery.furthest_step);
  for (const auto& [gang, count] : recovery.restarts) {
    if (gang.empty()) {
      saved.set_restarts_since_checkpoint(count);
    } else {
      (*saved.mutable_restarts_of_gangs())[gang] = count;
    }
  }
  AddAll(recovery.incidents, saved.mutable_incidents());
  for (const auto& [seat, count] : recovery.strikes)
    AddAll(std::vector(count, Saved(seat)), saved.mutable_strikes());
  for (const Seat& seat : recovery.quarantined) *saved.add_quarantined() = Saved(seat);
  for (const Seat& seat : recovery.vacated) *saved.add_vacated() = Saved(seat);
  for (const Seat& seat : recovery.corrupted) *saved.add_corrupted() = Saved(seat);
  saved.set_moving(recovery.moving);
  saved.set_moved_after_step(recovery.moved_after_step);
  return saved;
}

Recovery Restored(const stored::Recovery& saved) {
  Recovery recovery;
  recovery.stage = static_cast<Recovery::Stage>(saved.stage());
  recovery.since = ObserverClock().now();
  recovery.attempt = saved.attempt();
  recovery.furthest_step = saved.furthest_step();
  recovery.restarts.insert(saved.restarts_of_gangs().begin(), saved.restarts_of_gangs().end());
  recovery.restarts[""] = saved.restarts_since_checkpoint();
  recovery.incidents.assign(saved.incidents().begin(), saved.incidents().end());
  for (const stored::Seat& seat : saved.strikes()) ++recovery.strikes[Restored(seat)];
  for (const stored::Seat& seat : saved.quarantined()) recovery.quarantined.insert(Restored(seat));
  for (const stored::Seat& seat : saved.vacated()) recovery.vacated.insert(Restored(seat));
  for (const stored::Seat& seat : saved.corrupted()) recovery.corrupted.insert(Restored(seat));
  recovery.moving = saved.moving();
  recovery.moved_after_step = saved.moved_after_step();
  return recovery;
}

template <class From, class To>
void SaveEach(const From& records, To* saved) {
  for (const auto& [key, record] : records) (*saved)[key] = Saved(record);
}

template <class From, class To>
void RestoreEach(const From& saved, To& records) {
  for (const auto& [key, record] : saved) records[key] = Restored(record);
}

stored::Job Saved(const JobRecord& job) {
  stored::Job saved;
  saved.set_id(job.id);
  saved.set_state(StateName(job.state));
  saved.set_submitted_unix_ms(ToMillis(job.submitted_by_wall));
  saved.set_started_unix_ms(ToMillis(job.started_by_wall));
  saved.set_ended_unix_ms(ToMillis(job.ended_by_wall));
  saved.set_overtaken_slots(job.overtaken_slots);
  saved.set_stopped(job.stopped_at.has_value());
  saved.set_winding_down(job.winding_down);
  saved.set_resumable(job.resumable);
  *saved.mutable_recovery() = Saved(job.recovery);
  saved.mutable_rescue()->set_stage(static_cast<int>(job.rescue.stage));
  saved.mutable_rescue()->set_rescuer(job.rescue.rescuer);

  saved.set_on_gpus(job.placement.on_gpus);
  saved.set_home_node(job.placement.home_node);
  saved.set_driver(job.driver);
  SaveEach(job.path_checks, saved.mutable_path_checks());

  *saved.mutable_phase() = job.phase;
  saved.set_finished_steps(job.finished_steps);
  saved.set_total_steps(job.total_steps);
  const int64_t skipped = std::max<int64_t>(std::ssize(job.notes) - kMaxStoredNotes, 0);
  saved.mutable_notes()->Add(job.notes.begin() + skipped, job.notes.end());
  saved.set_dropped_notes(job.dropped_notes + skipped);
  *saved.mutable_history() = job.history;

  for (const Fault& fault : job.faults) *saved.add_faults() = Saved(fault);
  for (const auto& [id, fault] : job.returned_errors) *saved.add_returned_errors() = Saved(fault);
  SaveEach(job.lost_nodes, saved.mutable_lost_nodes());
  for (const auto& [id, findings] : job.findings) {
    if (job.processes.at(id).exited) (*saved.mutable_findings())[id] = findings;
  }
  saved.set_error_file(job.error_file);
  if (job.error) *saved.mutable_error() = *job.error;
  saved.set_error_recorded(job.error_recorded);
  AddAll(job.waits, saved.mutable_waits());
  return saved;
}

std::string KeyOf(const JobPart& part) {
  if (part.kind == JobPart::Kind::kLayout) return absl::StrCat(part.job, "/layout");
  return part.kind == JobPart::Kind::kProcess ? absl::StrCat(part.job, "/process/", part.process)
                                              : absl::StrCat(part.job, "/group/", part.group);
}

// Returns nullopt if the job no longer has the part.
std::optional<stored::Job> Saved(const JobRecord& job, const JobPart& part) {
  stored::Job saved;
  if (part.kind == JobPart::Kind::kProcess) {
    if (!job.processes.contains(part.process)) return std::nullopt;
    *saved.add_processes() = Saved(job.processes.at(part.process));
  } else if (part.kind == JobPart::Kind::kGroup) {
    if (!job.groups.contains(part.group)) return std::nullopt;
    (*saved.mutable_groups())[part.group] = Saved(job.groups.at(part.group));
  } else {
    for (const std::vector<Seat>& gang : job.placement.gangs) {
      stored::Job::Seats& seats = *saved.add_placement();
      for (const Seat& seat : gang) *seats.add_seats() = Saved(seat);
    }
    SaveEach(job.gangs, saved.mutable_gangs());
    saved.mutable_agents()->insert(job.agents.begin(), job.agents.end());
  }
  return saved;
}

// Returns the job's main record together with all of its parts.
stored::Job WithParts(stored::Job job, JobNumber number, const Records& records) {
  const std::string prefix = absl::StrCat(number, "/");
  for (auto part = records.parts.lower_bound(prefix);
       part != records.parts.end() && part->first.starts_with(prefix); ++part) {
    if (const std::optional<stored::Job>& row = part->second) job.MergeFrom(*row);
  }
  return job;
}

absl::StatusOr<JobState> StateNamed(std::string_view name) {
  for (const JobState state : {JobState::kPending, JobState::kRunning, JobState::kSucceeded,
                               JobState::kFailed, JobState::kCancelled}) {
    if (StateName(state) == name) return state;
  }
  return absl::DataLossError(absl::StrCat("a job has the unknown state '", name, "'"));
}

absl::Status RestoreJob(const stored::Job& saved, JobRecord& job) {
  job.id = saved.id();
  RH_ASSIGN(job.state, StateNamed(saved.state()));
  job.submitted_by_wall = absl::FromUnixMillis(saved.submitted_unix_ms());
  job.started_by_wall = FromMillis(saved.started_unix_ms());
  job.ended_by_wall = FromMillis(saved.ended_unix_ms());
  job.overtaken_slots = saved.overtaken_slots();
  job.winding_down = saved.winding_down();
  job.resumable = saved.resumable();
  job.recovery = Restored(saved.recovery());
  job.rescue.stage = static_cast<Rescue::Stage>(saved.rescue().stage());
  job.rescue.rescuer = saved.rescue().rescuer();
  if (saved.stopped()) job.stopped_at = ObserverClock().now();

  job.placement = {.on_gpus = saved.on_gpus(), .home_node = saved.home_node(), .gangs = {}};
  for (const stored::Job::Seats& gang : saved.placement()) {
    std::vector<Seat>& seats = job.placement.gangs.emplace_back();
    for (const stored::Seat& seat : gang.seats()) seats.push_back(Restored(seat));
  }
  if (job.started_by_wall) job.nodes = NodesOf(job.placement);
  job.agents.insert(saved.agents().begin(), saved.agents().end());
  job.driver = saved.driver();
  for (const stored::Process& process : saved.processes()) {
    job.processes[process.id()] = Restored(process);
    job.live_processes += process.gone() ? 0 : 1;
    job.awaited_processes += process.gone() || process.written_off() ? 0 : 1;
  }
  RestoreEach(saved.gangs(), job.gangs);
  RestoreEach(saved.groups(), job.groups);
  RestoreEach(saved.path_checks(), job.path_checks);

  job.phase = saved.phase();
  job.finished_steps = saved.finished_steps();
  job.total_steps = saved.total_steps();
  job.notes.assign(saved.notes().begin(), saved.notes().end());
  job.dropped_notes = saved.dropped_notes();
  job.history = saved.history();

  for (const stored::Fault& fault : saved.faults()) job.faults.push_back(Restored(fault));
  for (const stored::Fault& fault : saved.returned_errors())
    job.returned_errors[fault.process()] = Restored(fault);
  RestoreEach(saved.lost_nodes(), job.lost_nodes);
  job.findings.insert(saved.findings().begin(), saved.findings().end());
  job.error_file = saved.error_file();
  if (saved.has_error()) job.error = saved.error();
  job.error_recorded = saved.error_recorded();
  job.waits.assign(saved.waits().begin(), saved.waits().end());
  return absl::OkStatus();
}

absl::Status CheckReferences(const ClusterState& state) {
  for (const auto& [name, node] : state.nodes) {
    for (const JobNumber holder : node.slots) {
      if (holder != 0 && !state.jobs.contains(holder))
        return absl::DataLossError(
            absl::StrCat("a slot of node ", name, " is held by no known job"));
    }
  }
  for (const auto& [number, job] : state.jobs) {
    for (const std::string& node : job.nodes) {
      if (!job.ended() && !state.nodes.contains(node))
        return absl::DataLossError(
            absl::StrCat("job ", job.id, " runs on the unknown node ", node));
    }
  }
  return absl::OkStatus();
}

}  // namespace

Records RecordsOf(const ClusterState& state, const Unsaved& which) {
  Records records;
  records.last_id = state.last_id;
  for (const std::string& name : which.nodes) {
    records.nodes[name] =
        state.nodes.contains(name) ? std::optional(Saved(state.nodes.at(name))) : std::nullopt;
  }
  for (const JobNumber number : which.jobs) {
    records.jobs[number] =
        state.jobs.contains(number) ? std::optional(Saved(state.jobs.at(number))) : std::nullopt;
  }
  for (const JobPart& part : which.parts) {
    records.parts[KeyOf(part)] =
        state.jobs.contains(part.job) ? Saved(state.jobs.at(part.job), part) : std::nullopt;
  }
  for (const JobNumber number : which.submissions) {
    records.submissions[number] = state.jobs.contains(number)
                                      ? std::optional(state.jobs.at(number).submission)
                                      : std::nullopt;
  }
  return records;
}

absl::StatusOr<ClusterState> Restore(const Records& records) {
  ClusterState state;
  state.last_id = records.last_id;
  for (const auto& [name, saved] : records.nodes) {
    if (saved) state.nodes[name] = Restored(*saved);
  }
  for (const auto& [number, saved] : records.jobs) {
    if (!saved) continue;
    const auto submission = records.submissions.find(number);
    if (submission == records.submissions.end() || !submission->second)
      return absl::DataLossError(absl::StrCat("job ", saved->id(), " has no submission"));
    JobRecord& job = state.jobs[number];
    job.number = number;
    job.submission = submission->second.value_or(wire::Submission());
    job.timeouts = TimeoutsOf(job.submission);
    RH_TRY(RestoreJob(WithParts(*saved, number, records), job));
    // A job of format 1 is one record, which the next save replaces with its parts.
    if (!records.parts.contains(KeyOf({number}))) state.unsaved.AddWhole(job);
    for (const auto& [id, process] : job.processes) {
      if (!process.gone) state.job_of_process[id] = number;
    }
  }
  RH_TRY(CheckReferences(state));
  return state;
}

Timeouts TimeoutsOf(const wire::Submission& submission) {
  const wire::Submission::Timeouts& given = submission.timeouts();
  Timeouts timeouts;
  for (const auto& [timeout, value] :
       {std::pair(&timeouts.progress, &given.progress()),
        std::pair(&timeouts.frozen, &given.frozen()), std::pair(&timeouts.node, &given.node()),
        std::pair(&timeouts.io, &given.io()), std::pair(&timeouts.startup, &given.startup()),
        std::pair(&timeouts.schedule, &given.schedule())}) {
    const int64_t milliseconds = google::protobuf::util::TimeUtil::DurationToMilliseconds(*value);
    if (milliseconds > 0) *timeout = std::max(absl::Milliseconds(milliseconds), kShortestTimeout);
  }
  return timeouts;
}

}  // namespace rankherd
