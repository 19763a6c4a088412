#include "controller/core/views.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <set>

#include "absl/container/flat_hash_set.h"
#include "common/actor_names.h"
#include "common/status.h"
#include "common/text.h"
#include "common/timestamps.h"
#include "controller/diagnosis/stragglers.h"
#include "controller/diagnosis/wait_graph.h"
#include "sharding/mesh.h"

namespace rankherd {
namespace {

// Returns who waits for whom. The result is empty during a recovery, while there is no driver.
std::vector<v1::Wait> WaitsOf(const JobRecord& job) {
  return job.processes.contains(job.driver) ? WaitGraph(job).Waits() : std::vector<v1::Wait>();
}

// Returns the job's brief status, which has no actors and only the kind and summary of its error.
v1::JobStatus JobHeadline(const JobRecord& job) {
  v1::JobStatus status;
  status.set_id(job.id);
  status.set_name(job.submission.name());
  status.set_state(job.recovering() ? "RECOVERING" : StateName(job.state));
  status.set_step(job.finished_steps);
  status.set_total_steps(job.total_steps);
  status.set_waiting_for(job.waiting_for);
  status.set_resumable(job.resumable);
  status.set_priority(job.submission.priority());
  for (const auto& reservation : job.submission.reservations())
    status.set_slots(status.slots() + reservation.slots());
  *status.mutable_submitted() = StampOf(job.submitted_by_wall);
  if (job.started_by_wall) *status.mutable_started() = StampOf(*job.started_by_wall);
  if (job.ended_by_wall) *status.mutable_ended() = StampOf(*job.ended_by_wall);
  if (!job.ended() && job.waiting_for.empty()) status.set_waiting_for(job.driver_waits_for);
  if (job.rescuing()) status.set_waiting_for("its last finished step to be saved");
  // A job is shown as running until its rescue is over and its error has been written, because a
  // client that sees that the job has ended may at once resume it or read errors.jsonl.
  const bool is_writing = job.error && !job.error_recorded;
  if ((job.rescuing() || is_writing) && !job.submission.keep_alive()) {
    status.set_state(StateName(JobState::kRunning));
    status.clear_ended();
  }
  if (job.error) {
    status.mutable_error()->set_kind(job.error->kind());
    status.mutable_error()->set_summary(job.error->summary());
  }
  status.set_run_folder(job.submission.run_folder());
  if (const auto& curves = job.history.curves(); !curves.empty() && !curves[0].values().empty()) {
    status.set_figure_name(curves[0].name());
    status.set_figure(curves[0].latest());
  }
  return status;
}

std::string_view ProcessStateName(const JobRecord& job, const ProcessRecord& process) {
  if (process.gone) return "STOPPED";
  if (!job.ended() && job.waiting_for.empty() && (IsSuspect(process) || process.suspected))
    return "SUSPECT";
  const bool ready = process.is_driver() ? process.pid != 0 : !process.address.empty();
  return ready ? "RUNNING" : "STARTING";
}

std::string_view ActorPhase(const JobRecord& job, const ProcessRecord& process,
                            const v1::ActorRef& actor) {
  const wire::Vitals& vitals = process.vitals;
  if (process.is_driver()) return job.phase.name();
  if (vitals.role() == actor.role() && vitals.calls() > vitals.replies()) return vitals.method();
  return "idle";
}

std::string_view ActorActivity(const ProcessRecord& process, const v1::ActorStatus& actor) {
  if (actor.state() != "RUNNING") return "";
  const ProcessState process_state = ProcessStateOf(process);
  if (process_state == ProcessState::kIdle || actor.phase() == "idle") return "idle";
  return process_state == ProcessState::kRunning ? "working" : "waiting";
}

// Describes a stalled or silent process. Returns an empty string for a process that is making
// progress, idle or dead.
std::string ProcessDetail(const ProcessRecord& process) {
  const ProcessState process_state = ProcessStateOf(process);
  if (process_state == ProcessState::kDead || process_state == ProcessState::kIdle) return "";
  return process_state == ProcessState::kSilent || TimeSinceProgress(process) >= absl::Seconds(1)
             ? DescribeActivity(process)
             : "";
}

v1::JobStatus DescribeJob(const JobRecord& job) {
  v1::JobStatus status = JobHeadline(job);
  if (job.error) *status.mutable_error() = *job.error;
  status.mutable_incidents()->Add(job.recovery.incidents.begin(), job.recovery.incidents.end());
  absl::flat_hash_set<std::string> culprits;
  for (const v1::ActorRef& culprit : status.error().culprits()) culprits.insert(LabelOf(culprit));
  std::map<ProcessId, std::string> slowness;
  for (const auto& [id, seconds] : FindStragglers(job)) {
    v1::Straggler& straggler = *status.add_stragglers();
    *straggler.mutable_actor() = ActingActor(job.processes.at(id));
    straggler.set_held_up_seconds(std::round(seconds * 10) / 10);
    slowness[id] = absl::StrCat("is slow: its gang waited ", Rounded(absl::Seconds(seconds)),
                                " for it in the last minute");
  }
  for (const auto& [id, process] : job.processes) {
    if (id == job.rescue.rescuer) continue;
    std::string detail = ProcessDetail(process);
    if (detail.empty() && slowness.contains(id)) detail = slowness.at(id);
    const std::string acting = detail.empty() ? "" : ActingActor(process).role();
    for (const v1::ActorRef& actor : ActorsOf(process)) {
      v1::ActorStatus& entry = *status.add_actors();
      entry.set_role(actor.role());
      entry.set_rank(actor.rank());
      entry.set_node(actor.node());
      entry.set_pid(actor.pid());
      entry.set_state(!culprits.empty() && culprits.contains(LabelOf(actor))
                          ? "FAILED"
                          : ProcessStateName(job, process));
      entry.set_phase(ActorPhase(job, process, actor));
      entry.set_activity(ActorActivity(process, entry));
      if (actor.role() != acting) continue;
      entry.set_detail(detail);
      if (!job.ended()) entry.set_stack(process.stack);
    }
  }
  return status;
}

// Returns the keys that do not have the same value in all of `jobs`.
std::set<std::string> DifferingKeys(const std::vector<const JobRecord*>& jobs) {
  std::set<std::string> keys;
  const auto add = [&](const auto& some, const auto& others) {
    for (const auto& [key, value] : some) {
      const auto other = others.find(key);
      if (other == others.end() || other->second != value) keys.insert(key);
    }
  };
  for (const JobRecord* job : jobs | std::views::drop(1)) {
    add(job->submission.settings(), jobs.front()->submission.settings());
    add(jobs.front()->submission.settings(), job->submission.settings());
  }
  return keys;
}

void AddDifferingSettings(const ClusterState& state, v1::ClusterStatus& status) {
  // The work is bounded, because the dashboard asks for all jobs once a second.
  constexpr size_t kMaxComparedJobs = 200;
  std::map<std::string_view, v1::JobStatus*> listed;
  for (v1::JobStatus& job : *status.mutable_jobs()) listed[job.id()] = &job;
  std::map<std::string_view, std::vector<const JobRecord*>> by_name;
  for (const auto& [number, job] :
       state.jobs | std::views::reverse | std::views::take(kMaxComparedJobs)) {
    if (!job.submission.settings().empty()) by_name[job.submission.name()].push_back(&job);
  }
  for (const auto& [name, jobs] : by_name) {
    const std::set<std::string> keys = DifferingKeys(jobs);
    for (const JobRecord* job : jobs) {
      if (!listed.contains(job->id)) continue;
      for (const auto& [key, value] : job->submission.settings()) {
        if (keys.contains(key)) (*listed[job->id]->mutable_differing_settings())[key] = value;
      }
    }
  }
}

void AddMeshes(const wire::Submission::Reservation& reservation, v1::JobDetail& detail) {
  for (const auto& [role, parallel] : std::map<std::string, wire::Parallel>(
           reservation.meshes().begin(), reservation.meshes().end())) {
    Mesh mesh = Mesh::Of(parallel);
    if (std::min({mesh.cp, mesh.tp, mesh.pp}) < 1 ||
        1.0 * mesh.cp * mesh.tp * mesh.pp > reservation.slots())
      continue;
    mesh.dp = reservation.slots() / mesh.ranks_per_batch();
    v1::RoleMesh& shown = *detail.add_meshes();
    shown.set_role(role);
    shown.set_description(Describe(mesh));
    for (const auto& [name, size, stride] : AxesOf(mesh)) {
      v1::RoleMesh::Axis& axis = *shown.add_axes();
      axis.set_name(name);
      axis.set_size(size);
      axis.set_stride(stride);
    }
  }
}

// Maps a node and a slot to the reason why a job holds the slot without using it. Either the slot
// is quarantined, or a process of a settled job has not exited from it.
using StuckSlots = std::map<std::string, std::map<int, std::string>>;

StuckSlots FindStuckSlots(const ClusterState& state) {
  StuckSlots stuck;
  for (const auto& [number, job] : state.jobs) {
    for (const Seat& seat : job.recovery.quarantined) {
      if (!job.settled())
        stuck[seat.node][seat.slot] = absl::StrCat("job ", job.id, " has left it after faults");
    }
    if (!job.settled() || job.live_processes == 0) continue;
    for (const auto& [id, process] : job.processes) {
      if (process.gone || process.seat.slot < 0) continue;
      stuck[process.seat.node][process.seat.slot] =
          absl::StrCat("pid ", process.pid, " of job ", job.id, " has not ended");
    }
  }
  return stuck;
}

v1::NodeStatus DescribeNode(const NodeRecord& node, std::map<int, std::string> set_aside,
                            bool has_jobs) {
  v1::NodeStatus status;
  status.set_name(node.offer.name());
  status.set_state(node.lost      ? "LOST"
                   : node.drained ? (has_jobs ? "DRAINING" : "DRAINED")
                   : node.silent  ? "SILENT"
                                  : "READY");
  status.set_slots(node.offer.slots());
  status.set_device(node.offer.device());
  *status.mutable_labels() = node.offer.labels();
  status.set_address(node.offer.host());
  if (node.lost) return status;

  if (node.load.has_node()) *status.mutable_load() = node.load.node();
  set_aside.insert(node.offer.set_aside().begin(), node.offer.set_aside().end());
  for (const auto& [slot, reason] : set_aside) {
    v1::NodeStatus::SetAside& entry = *status.add_set_aside();
    entry.set_slot(slot);
    entry.set_reason(reason);
  }
  for (int slot = 0; slot < std::ssize(node.slots); ++slot) {
    if (node.slots[slot] == 0 && !set_aside.contains(slot))
      status.set_free_slots(status.free_slots() + 1);
  }
  return status;
}

}  // namespace

std::string_view StateName(JobState state) {
  switch (state) {
    case JobState::kPending:
      return "PENDING";
    case JobState::kRunning:
      return "RUNNING";
    case JobState::kSucceeded:
      return "SUCCEEDED";
    case JobState::kFailed:
      return "FAILED";
    case JobState::kCancelled:
      return "CANCELLED";
  }
  return "";
}

absl::StatusOr<const JobRecord*> FindJob(const ClusterState& state, std::string_view id) {
  const JobRecord* named = nullptr;
  for (const auto& [number, job] : state.jobs) {
    if (job.id == id) return &job;
    if (job.submission.name() == id) named = &job;
  }
  if (named != nullptr) return named;
  return absl::NotFoundError(
      absl::StrCat("there is no job '", id, "'; `rankherd status` lists them"));
}

absl::StatusOr<const NodeRecord*> FindNode(const ClusterState& state, const std::string& name) {
  if (const auto node = state.nodes.find(name); node != state.nodes.end()) return &node->second;
  return absl::NotFoundError(
      absl::StrCat("there is no node '", name, "'; `rankherd status` lists them"));
}

absl::StatusOr<const ProcessRecord*> FindProcess(const JobRecord& job, std::string_view actor) {
  for (const auto& [id, process] : job.processes) {
    if (!actor.ends_with(absl::AlphaNum(process.rank).Piece())) continue;
    for (const v1::ActorRef& hosted : ActorsOf(process)) {
      if (LabelOf(hosted) == actor) return &process;
    }
  }
  return absl::NotFoundError(absl::StrCat("job ", job.id, " has no actor '", actor,
                                          "'; `rankherd status ", job.id, "` lists them"));
}

absl::StatusOr<v1::ClusterStatus> DescribeCluster(const ClusterState& state,
                                                  const wire::StatusRequest& request) {
  v1::ClusterStatus status;
  StuckSlots stuck = FindStuckSlots(state);
  absl::flat_hash_set<std::string_view> busy;
  for (const auto& [number, job] : state.jobs) {
    if (!job.settled()) busy.insert(job.nodes.begin(), job.nodes.end());
    // A job that has left a node may still need the snapshots there.
    for (const auto& [node, address] : job.agents) busy.insert(node);
  }
  for (const auto& [name, node] : state.nodes)
    *status.add_nodes() = DescribeNode(node, stuck[name], busy.contains(name));

  const auto describe = request.brief() ? JobHeadline : DescribeJob;
  if (request.job().empty()) {
    for (const auto& [number, job] : state.jobs) *status.add_jobs() = describe(job);
  } else {
    RH_ASSIGN(const JobRecord* job, FindJob(state, request.job()));
    *status.add_jobs() = describe(*job);
  }
  AddDifferingSettings(state, status);
  return status;
}

v1::JobDetail DescribeInDetail(const ClusterState& state, const JobRecord& job) {
  constexpr size_t kMaxMessages = 20;
  v1::JobDetail detail;
  *detail.mutable_job() = DescribeJob(job);
  if (job.error) detail.mutable_job()->mutable_error()->clear_affected();
  *detail.mutable_history() = job.history;
  const bool running = job.state == JobState::kRunning;
  const std::vector<v1::Wait> waits = running ? WaitsOf(job) : job.waits;
  detail.mutable_waits()->Add(waits.begin(), waits.end());
  for (const auto& reservation : job.submission.reservations()) AddMeshes(reservation, detail);
  detail.set_phase(job.phase.name());
  if (running) detail.set_phase_seconds(absl::ToDoubleSeconds(state.clock.now() - job.phase_since));
  for (const wire::Note& note : std::views::reverse(job.notes)) {
    const bool is_current = note.has_transient() && &note == &job.notes.back() && running;
    if (note.has_text() || is_current)
      detail.add_messages(is_current ? note.transient() : note.text());
    if (detail.messages_size() == kMaxMessages) break;
  }
  std::ranges::reverse(*detail.mutable_messages());
  return detail;
}

wire::JobUpdate UpdateSince(const JobRecord& job, int64_t next_note) {
  wire::JobUpdate update;
  *update.mutable_status() = JobHeadline(job);
  if (job.error) *update.mutable_status()->mutable_error() = *job.error;
  for (int64_t i = std::max<int64_t>(next_note - job.dropped_notes, 0); i < std::ssize(job.notes);
       ++i) {
    *update.add_notes() = job.notes[i];
  }
  update.set_next_note(job.dropped_notes + std::ssize(job.notes));
  // A failed job is reported as settled only after its error has been written, because a client may
  // read errors.jsonl as soon as it stops following the job.
  const bool recorded = !job.error || job.error_recorded;
  update.set_settled(job.settled() && recorded);
  update.set_kept(job.kept() && recorded);
  update.set_winding_down(job.winding_down);
  update.set_has_error_file(!job.error_file.empty());
  return update;
}

std::map<std::string, wire::Examine> ExaminationsOf(const JobRecord& job,
                                                    absl::FunctionRef<bool(ProcessId)> is_witness) {
  std::map<std::string, wire::Examine> requests;
  for (const auto& [id, process] : job.processes) {
    if (!IsAlive(process)) continue;
    wire::Examine& request = requests[process.seat.node];
    request.add_processes(id);
    if (is_witness(id)) request.add_witnesses(id);
  }
  return requests;
}

wire::Stacks DescribeStacks(const JobRecord& job,
                            const std::map<ProcessId, wire::ProcessFindings>& findings) {
  wire::Stacks stacks;
  for (const auto& [id, process] : job.processes) {
    if (!IsAlive(process)) continue;
    wire::Stacks::Process& entry = *stacks.add_processes();
    *entry.mutable_actor() = ActingActor(process);
    const auto found = findings.find(id);
    if (found == findings.end()) {
      entry.set_doing("is on a node that does not answer");
      continue;
    }
    entry.set_doing(DescribeActivity(process));
    entry.set_stack(found->second.stack().empty()
                        ? "no stack; its state is " + found->second.kernel_state() + "\n"
                        : found->second.stack());
    for (std::string& line : DescribeRing(found->second)) entry.add_collectives(std::move(line));
  }
  for (std::string& line : DescribeWaits(WaitsOf(job))) stacks.add_waiting(std::move(line));
  return stacks;
}

}  // namespace rankherd
