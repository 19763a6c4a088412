// This file handles the requests of drivers and workers: starting gangs, building collective
// groups, relaying bootstrap data, and checking that all nodes can read a path.
#include <algorithm>
#include <ranges>
#include <set>

#include "common/status.h"
#include "common/text.h"
#include "controller/core/transition.h"

namespace rankherd {
namespace {

constexpr int kMaxSlotlessWorkers = 1024;
// The shortest timeout of a path check. It leaves time for an automounter to mount the path.
constexpr absl::Duration kMinPathCheckTimeout = absl::Seconds(30);

template <class... Parts>
absl::Status Refusal(const Parts&... parts) {
  return absl::FailedPreconditionError(absl::StrCat(parts...));
}

struct GangRoom {
  int size = 0;
  // The seats for the ranks that have no worker yet, in rank order.
  std::vector<Seat> free_seats;
  std::string program;
};

// Returns the size, free seats and program of the gang that `spawn` asks for. `kept` is the number
// of the gang's workers that have survived a recovery, and so already have seats.
absl::StatusOr<GangRoom> RoomFor(const JobRecord& job, const wire::SpawnGang& spawn, int kept) {
  if (spawn.slotless_size() < 0 || spawn.slotless_size() > kMaxSlotlessWorkers)
    return Refusal("a gang without slots has 1 to ", kMaxSlotlessWorkers, " workers");
  GangRoom room = {.size = spawn.slotless_size(), .free_seats = {}, .program = spawn.program()};
  if (room.size > 0) {
    if (spawn.slots() != 0 || !spawn.reservation().empty())
      return Refusal("gang '", spawn.name(), "' has a slotless_size, and so can take no slots");
    std::vector<std::string> nodes = {job.placement.home_node};
    for (const std::string& node : job.nodes) {
      if (spawn.spread() && node != job.placement.home_node) nodes.push_back(node);
    }
    for (int rank = 0; rank < room.size; ++rank)
      room.free_seats.push_back({.node = nodes[rank % nodes.size()]});
    return room;
  }
  const std::string& name = spawn.reservation().empty() ? spawn.name() : spawn.reservation();
  const auto& reservations = job.submission.reservations();
  const auto reserved = std::ranges::find(reservations, name, &wire::Submission::Reservation::gang);
  if (reserved == reservations.end())
    return Refusal("the job reserved no slots for gang '", name, "'; add it to `workers`");
  if (room.program.empty()) room.program = reserved->program();

  std::set<Seat> taken;
  for (const auto& [id, process] : job.processes) taken.insert(process.seat);
  room.free_seats = job.placement.gangs[reserved - reservations.begin()];
  std::erase_if(room.free_seats, [&](const Seat& seat) { return taken.contains(seat); });
  const int most = kept + static_cast<int>(room.free_seats.size());
  room.size = spawn.slots() == 0 ? most : spawn.slots();
  if (room.size >= 1 && room.size <= most) return room;
  return Refusal("gang '", spawn.name(), "' asks for ",
                 spawn.slots() == 0 ? "the rest" : absl::StrCat(spawn.slots()), " of the ",
                 Count(reserved->slots(), "slot"), " of '", name, "', and ", most,
                 " are left for it");
}

absl::Status SpawnGang(Transition& transition, JobRecord& job, int64_t request,
                       const wire::SpawnGang& spawn) {
  if (!IsPlainName(spawn.name()) || spawn.name() == kDriverRole ||
      job.gangs.contains(spawn.name())) {
    return Refusal("the gang name '", spawn.name(), "' is taken, or is not a plain name");
  }
  if (spawn.max_restarts() < 0) return Refusal("a gang's max_restarts is at least 0");
  // The gang's workers that have survived a recovery, keyed by rank. They are reused.
  std::map<int, ProcessId> kept;
  for (const auto& [id, process] : job.processes) {
    if (process.gang == spawn.name() && (spawn.slots() == 0 || process.rank < spawn.slots()))
      kept[process.rank] = id;
  }
  RH_ASSIGN(const GangRoom room, RoomFor(job, spawn, static_cast<int>(kept.size())));
  if (room.size - std::distance(kept.begin(), kept.lower_bound(room.size)) >
      std::ssize(room.free_seats))
    return Refusal("gang '", spawn.name(), "' was of another size before the job's restart");
  const std::string& program = room.program.empty() ? job.submission.driver() : room.program;
  GangRecord& gang = job.gangs[spawn.name()];
  gang.device = job.placement.on_gpus && spawn.slotless_size() == 0 ? "cuda" : "cpu";
  gang.request = request;
  if (spawn.has_max_restarts()) gang.max_restarts = spawn.max_restarts();
  for (int rank = 0; rank < room.size; ++rank) {
    if (!kept.contains(rank)) {
      kept[rank] = transition.Launch(job, spawn.name(), rank, room.size, program,
                                     room.free_seats[gang.starting++]);
    }
    gang.processes.push_back(kept[rank]);
  }
  if (gang.starting == 0) AnnounceGang(transition, job, job.driver, gang);
  return absl::OkStatus();
}

absl::Status CreateGroup(Transition& transition, JobRecord& job, int64_t request,
                         const wire::CreateGroup& create) {
  std::vector<ProcessId> members;
  for (const auto& member : create.members()) {
    const auto gang = job.gangs.find(member.gang());
    if (gang == job.gangs.end() || member.rank() < 0 ||
        member.rank() >= std::ssize(gang->second.processes)) {
      return Refusal("group '", create.name(), "' names ", member.gang(), "/", member.rank(),
                     ", and there is no such worker");
    }
    members.push_back(gang->second.processes[member.rank()]);
  }
  if (members.empty() || std::set(members.begin(), members.end()).size() != members.size()) {
    return Refusal("group '", create.name(), "' must have members, each of them once");
  }
  // Building a group again starts a new epoch. Members that still wait in the old one get an error.
  GroupRecord& group = job.groups[create.name()];
  for (const auto& [rank, arrival] : group.arrivals) {
    transition.Refuse(job, group.members[rank], arrival.request,
                      Refusal("group '", create.name(), "' has been built anew"));
  }
  group = {.epoch = ++transition.state.last_id, .members = std::move(members)};
  transition.Respond(job, job.driver, request);
  return absl::OkStatus();
}

absl::StatusOr<int> RankInGroup(const JobRecord& job, const std::string& name, ProcessId process) {
  const auto group = job.groups.find(name);
  if (group == job.groups.end()) return Refusal("the driver has created no group '", name, "'");
  const std::vector<ProcessId>& members = group->second.members;
  const auto member = std::ranges::find(members, process);
  if (member == members.end()) return Refusal("this worker is not in group '", name, "'");
  return static_cast<int>(member - members.begin());
}

absl::Status JoinGroup(Transition& transition, JobRecord& job, ProcessId sender, int64_t request,
                       const std::string& name) {
  RH_ASSIGN(const int rank, RankInGroup(job, name, sender));
  const GroupRecord& group = job.groups.at(name);
  wire::Response response;
  response.mutable_membership()->set_epoch(group.epoch);
  response.mutable_membership()->set_rank(rank);
  response.mutable_membership()->set_size(static_cast<int>(group.members.size()));
  transition.Respond(job, sender, request, response);
  return absl::OkStatus();
}

absl::Status Contribute(Transition& transition, JobRecord& job, ProcessId sender, int64_t request,
                        const wire::Contribution& part) {
  RH_ASSIGN(const int rank, RankInGroup(job, part.group(), sender));
  GroupRecord& group = job.groups.at(part.group());
  if (part.epoch() != group.epoch || part.round() != group.round || group.arrivals.contains(rank)) {
    return Refusal("group '", part.group(), "' is at epoch ", group.epoch, ", round ", group.round,
                   "; this message, of epoch ", part.epoch(), ", round ", part.round(),
                   ", is stale");
  }
  group.arrivals[rank] = {request, part.data()};
  if (group.arrivals.size() < group.members.size()) return absl::OkStatus();

  wire::Response response;
  std::map<ProcessId, int64_t> requests;
  for (const auto& [member, arrival] : std::exchange(group.arrivals, {})) {
    response.mutable_gathered()->add_data(arrival.data);
    requests[group.members[member]] = arrival.request;
  }
  transition.Respond(job, requests, response);
  ++group.round;
  return absl::OkStatus();
}

// Asks each of the job's nodes whether it can read `path`. The controller sets no timer, because a
// node that never answers is eventually declared lost, which is an error for the job.
void CheckPath(Transition& transition, JobRecord& job, int64_t request, const std::string& path) {
  job.path_checks[request] = {.unanswered = job.nodes};
  wire::AgentCommand command;
  wire::Inspect& inspect = *command.mutable_inspect();
  inspect.set_id(request);
  inspect.set_job(job.number);
  inspect.add_paths(path);
  inspect.set_patience_ms(
      absl::ToInt64Milliseconds(std::max(job.timeouts.progress, kMinPathCheckTimeout)));
  for (const std::string& node : job.nodes) transition.Command(node, command);
}

absl::Status Serve(Transition& transition, JobRecord& job, ProcessId sender,
                   const wire::Request& request) {
  if (request.has_join_group()) {
    return JoinGroup(transition, job, sender, request.id(), request.join_group());
  }
  if (request.has_contribution()) {
    return Contribute(transition, job, sender, request.id(), request.contribution());
  }
  if (sender != job.driver) return Refusal("only the driver starts gangs and builds groups");
  if (request.has_check_path()) {
    CheckPath(transition, job, request.id(), request.check_path());
    return absl::OkStatus();
  }
  if (request.has_spawn_gang())
    return SpawnGang(transition, job, request.id(), request.spawn_gang());
  return CreateGroup(transition, job, request.id(), request.create_group());
}

}  // namespace

void AnnounceGang(Transition& transition, const JobRecord& job, ProcessId driver,
                  const GangRecord& gang) {
  wire::Response response;
  wire::GangReady& ready = *response.mutable_gang_ready();
  ready.set_device(gang.device);
  std::map<std::string, int> index_of_node;
  for (const ProcessId id : gang.processes) {
    const ProcessRecord& process = job.processes.at(id);
    const auto [index, is_new] =
        index_of_node.try_emplace(process.seat.node, ready.certificates_size());
    if (is_new)
      ready.add_certificates(transition.state.nodes.at(process.seat.node).offer.certificate());
    ready.add_certificate_of(index->second);
    ready.add_addresses(process.address);
  }
  transition.Respond(job, driver, gang.request, response);
}

void HandleRequest(Transition& transition, JobRecord& job, ProcessId sender,
                   const wire::Request& request) {
  const absl::Status status = Serve(transition, job, sender, request);
  if (!status.ok()) transition.Refuse(job, sender, request.id(), status);
}

void HandleListening(Transition& transition, JobRecord& job, ProcessRecord& worker,
                     const std::string& address) {
  const auto found = job.gangs.find(worker.gang);
  if (found == job.gangs.end() || !worker.address.empty()) return;
  worker.address = address;
  GangRecord& gang = found->second;
  if (--gang.starting == 0) AnnounceGang(transition, job, job.driver, gang);
}

void HandleInspection(Transition& transition, const std::string& node,
                      const wire::Inspection& inspection) {
  const auto asker = transition.state.jobs.find(inspection.job());
  if (asker == transition.state.jobs.end() || !asker->second.path_checks.contains(inspection.id()))
    return;
  JobRecord& job = asker->second;
  transition.Changed(job);
  PathCheck& check = job.path_checks.at(inspection.id());
  check.unanswered.erase(node);
  for (const auto& [path, why] : inspection.unseen())
    check.problems[node] = absl::StrCat(path, ": ", why);
  if (!check.unanswered.empty()) return;

  if (check.problems.empty()) {
    transition.Respond(job, job.driver, inspection.id());
  } else {
    const auto names = std::views::keys(check.problems);
    transition.Refuse(job, job.driver, inspection.id(),
                      Invalid(ListNodes({names.begin(), names.end()}), " cannot see ",
                              check.problems.begin()->second));
  }
  job.path_checks.erase(inspection.id());
}

}  // namespace rankherd
