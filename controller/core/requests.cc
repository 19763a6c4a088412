// This file handles the requests of drivers and workers. It starts gangs, tells a driver where its
// job runs, and checks that all nodes can read a path. Groups are built in groups.cc.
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
  transition.ChangedLayout(job);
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
  if (request.has_join_group()) return JoinGroup(transition, job, sender, request);
  if (request.has_contribution()) return Contribute(transition, job, sender, request);
  if (sender != job.driver) return Refusal("only the driver starts gangs and builds groups");
  if (request.has_spawn_gang())
    return SpawnGang(transition, job, request.id(), request.spawn_gang());
  if (request.has_create_groups()) return CreateGroups(transition, job, request);
  if (request.has_check_path()) {
    CheckPath(transition, job, request.id(), request.check_path());
  } else if (request.has_locate()) {
    Locate(transition, job, sender, request.id());
  } else if (request.has_move()) {
    HandleMoveRequest(transition, job, request.id());
  } else {
    return Refusal("the request is from another version of rankherd");
  }
  return absl::OkStatus();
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

wire::AgentAddress AgentAddressOf(const ClusterState& state, const JobRecord& job,
                                  const std::string& node) {
  wire::AgentAddress agent;
  agent.set_node(node);
  if (const auto found = job.agents.find(node); found != job.agents.end())
    agent.set_address(found->second);
  agent.set_certificate(state.nodes.at(node).offer.certificate());
  return agent;
}

void Locate(Transition& transition, JobRecord& job, ProcessId driver, int64_t request) {
  const ClusterState& state = transition.state;
  const bool is_local = std::ranges::all_of(job.agents, [&](const auto& agent) {
    return !job.nodes.contains(agent.first) || IsLocalOnly(agent.second);
  });
  wire::Response response;
  wire::Whereabouts& where = *response.mutable_whereabouts();
  std::map<std::string, int> index_of_node;
  std::vector<std::string> left;
  for (const auto& [node, address] : job.agents) {
    if (!job.nodes.contains(node)) {
      left.push_back(node);
    } else if (!address.empty()) {
      index_of_node[node] = where.agents_size();
      *where.add_agents() = AgentAddressOf(state, job, node);
    }
  }
  where.set_current_nodes(where.agents_size());
  // A node that the job has left is of no use if the job's other nodes cannot reach its agent.
  for (const std::string& node : left) {
    const std::string& address = job.agents.at(node);
    if (address.empty() || (IsLocalOnly(address) && !is_local)) {
      transition.ForgetAgent(job, node);
    } else {
      *where.add_agents() = AgentAddressOf(state, job, node);
    }
  }
  for (const auto& [name, gang] : job.gangs) {
    for (const ProcessId id : gang.processes)
      (*where.mutable_gangs())[name].add_agents(index_of_node[job.processes.at(id).seat.node]);
  }
  transition.Respond(job, driver, request, response);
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
  transition.ChangedLayout(job);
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
