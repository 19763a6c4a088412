#include "tests/simulation/cluster.h"

#include <csignal>

#include "absl/strings/str_join.h"
#include "common/actor_names.h"
#include "controller/core/views.h"
#include "google/protobuf/util/time_util.h"
#include "runtime/exception.h"
#include "tests/simulation/controller.h"
#include "tests/simulation/job.h"

namespace rankherd::simulation {
namespace {

constexpr int kTicksPerSecond = 25;
constexpr int kLastTick = 600 * kTicksPerSecond;

enum class Disaster : uint8_t {
  kNone,
  kControllerPause,
  kAgentPause,
  kCancel,
  kAgentDeath,
  kNodeCutOff,
  kLinkCut
};

struct Agent {
  AgentId id;
  int slots = 0;
  // It has a session, and in that a connection.
  bool connected = false;
  bool attached = false;
  // After a dropped connection, the tick at which it opens another.
  std::optional<int> back_at = {};
  wire::KeptSecrets secrets = {};
  Sequencer<wire::AgentMessage> link = {};
  // Until they are reaped.
  std::map<int64_t, std::shared_ptr<Process>> processes = {};
};

class Cluster {
 public:
  Cluster(int seed, std::string& trace)
      : dice_(seed),
        trace_(trace),
        loss_percent_(dice_.Roll(0, 10)),
        most_delay_(dice_.Roll(0, 6)),
        recovers_(seed % 2 == 1) {
    int slots = 0;
    for (int count = dice_.Roll(2, 4), i = 0; i < count; ++i) {
      Agent& agent =
          agents_[absl::StrCat("n", i)] = {.id = {absl::StrCat("n", i)}, .slots = dice_.Roll(2, 4)};
      slots += agent.slots;
      Join(agent);
    }
    for (int crashes = dice_.Roll(-3, 3); crashes > 0; --crashes)
      crashes_.insert(dice_.Roll(0, 12 * kTicksPerSecond));
    for (int drops = dice_.Roll(-2, 6); drops > 0; --drops)
      drops_.insert(dice_.Roll(0, 20 * kTicksPerSecond));
    disaster_ = dice_.Roll(0, 1) == 0 ? Disaster::kNone : static_cast<Disaster>(dice_.Roll(1, 6));
    disaster_start_ = dice_.Roll(0, 12 * kTicksPerSecond);
    disaster_end_ = disaster_start_ +
                    dice_.Roll(1, disaster_ == Disaster::kAgentPause ? 2 : 20) * kTicksPerSecond;
    for (int count = dice_.Roll(1, 3), i = 0; i < count; ++i) {
      // One cause at a time, so that there is one right answer.
      const auto mishap =
          disaster_ > Disaster::kCancel
              ? Mishap::kNone
              : static_cast<Mishap>(dice_.Roll(0, static_cast<int>(Mishap::kCount) - 1));
      const Job& job = jobs_.emplace_back(absl::StrCat("job", i), slots, mishap, recovers_, dice_,
                                          std::bind_front(&Cluster::Reachable, this));
      submissions_.emplace(dice_.Roll(0, 50), JobSubmitted{job.id(), job.submission()});
    }
  }

  void Run(Tally& tally) {
    const auto over = [](const auto& entry) {
      return entry.second.ended() && entry.second.live_processes == 0;
    };
    for (; state().jobs.size() < jobs_.size() || !std::ranges::all_of(state().jobs, over);
         ++tick_) {
      Require(tick_ < kLastTick, "a job never ended");
      if (tick_ == restart_at_) controller_.Restart(Now());
      Strike();
      if (drops_.contains(tick_)) DropConnection(tally);
      for (auto& [name, agent] : agents_) RunNode(agent);
      for (Job& job : jobs_) job.Tick();
      if (crashes_.contains(tick_) && ControllerRuns()) Crash(tally);

      if (ControllerRuns()) RunController();
    }
    controller_.Commit();
    controller_.CheckDisk();
    for (const Job& job : jobs_) {
      ++tally[Judge(job, *ValueOrThrow(FindJob(state(), job.id())))];
      tally["rescues"] += job.was_rescued() ? 1 : 0;
      tally["stale epochs refused"] += job.stale_messages_refused();
    }
    for (const auto& [name, node] : state().nodes)
      Require(std::ranges::count(node.slots, 0) == std::ssize(node.slots),
              "a slot was never freed");
  }

 private:
  const ClusterState& state() const { return controller_.state(); }
  bool ControllerRuns() const {
    return tick_ >= restart_at_ && !During(Disaster::kControllerPause);
  }
  absl::Time Now() const { return absl::FromUnixSeconds(1'000'000) + tick_ * kTick; }
  bool During(Disaster disaster) const {
    return disaster_ == disaster && tick_ >= disaster_start_ && tick_ < disaster_end_;
  }
  bool IsCutOff(const std::string& node) const {
    return node == "n0" && During(Disaster::kNodeCutOff);
  }

  bool Reachable(const std::string& from, const std::string& to) const {
    const bool on_cut_link =
        disaster_ == Disaster::kLinkCut && tick_ >= disaster_start_ && std::max(from, to) == "n1";
    return from == to || !(on_cut_link || IsCutOff(from) || IsCutOff(to));
  }

  template <class T>
  std::vector<T> Due(std::multimap<int, T>& queue) const {
    std::vector<T> due;
    while (!queue.empty() && queue.begin()->first <= tick_)
      due.push_back(std::move(queue.extract(queue.begin()).mapped()));
    return due;
  }

  // When each copy of a message arrives: never, once or twice, and now and then very late.
  std::vector<int> Arrivals(const std::string& node) {
    std::vector<int> ticks;
    for (int copies = dice_.Roll(0, 19) == 0 ? 2 : 1; copies > 0; --copies) {
      if (IsCutOff(node) || dice_.Roll(0, 99) < loss_percent_) continue;
      ticks.push_back(tick_ +
                      dice_.Roll(0, dice_.Roll(0, 49) == 0 ? 30 * kTicksPerSecond : most_delay_));
    }
    return ticks;
  }

  void ToController(int tick, Event event) { to_controller_.emplace(tick, std::move(event)); }

  void Transmit(const Agent& agent, const wire::AgentMessage& message) {
    if (!agent.attached) return;
    for (const int tick : Arrivals(agent.id.node)) ToController(tick, FromAgent{agent.id, message});
  }

  void SendEvent(Agent& agent, wire::ProcessEvent event) {
    wire::AgentMessage message;
    *message.mutable_event() = std::move(event);
    Transmit(agent, agent.link.Send(std::move(message)));
  }

  void Feed(const Event& event) { controller_.Feed(event, Now()); }

  void RunController() {
    // A user repeats a submission until it is acknowledged.
    for (auto due = submissions_.begin(); due != submissions_.upper_bound(tick_); ++due)
      Feed(due->second);
    for (Event& event : Due(to_controller_)) Feed(event);
    Feed(rankherd::Tick{});
    if (crashes_.contains(tick_ + 1) && dice_.Roll(0, 1) == 0) return;
    const Commands commands = controller_.Commit();
    if (crashes_.contains(tick_ + 1) && dice_.Roll(0, 1) == 0) return;
    CarryOut(commands);
    Due(submissions_);
  }

  void CarryOut(const Commands& commands) {
    for (const Commands::ToAgent& command : commands.to_agents) {
      Agent& agent = agents_.at(command.agent.node);
      // A stream loses nothing, and this alone relies on that.
      if (command.command.has_keep() && command.agent == agent.id)
        agent.secrets = command.command.keep();
      for (const auto& [job, secrets] : command.command.keep().jobs()) ever_kept_.insert(job);
      for (const int tick : Arrivals(command.agent.node))
        to_agents_[command.agent.node].emplace(tick, command);
    }
    hung_up_.insert(commands.disconnect.begin(), commands.disconnect.end());
    for (const Commands::AppendError& append : commands.errors) {
      Require(recovers_ || errors_.try_emplace(append.file, append.error.time()).first->second ==
                               append.error.time(),
              "a job had two errors");
      ToController(tick_ + 1, ErrorRecorded{append.job});
    }
    for (const auto& [level, line, where] : commands.log)
      absl::StrAppend(&trace_, absl::FormatDuration(tick_ * kTick), " ", line, "\n");
  }

  // It may have got as far as storing its last changes, or even as far as acting on them.
  void Crash(Tally& tally) {
    restart_at_ = tick_ + dice_.Roll(1, 20 * kTicksPerSecond);
    absl::StrAppend(&trace_, absl::FormatDuration(tick_ * kTick),
                    " the controller is killed until ", absl::FormatDuration(restart_at_ * kTick),
                    "\n");
    tally["restarts under a running job"] += state().job_of_process.empty() ? 0 : 1;
    to_controller_.clear();
    for (auto& [name, agent] : agents_) agent.attached = false;
  }

  void Join(Agent& agent) {
    wire::NodeOffer offer;
    offer.set_name(agent.id.node);
    offer.set_slots(agent.slots);

    if (!agent.connected) {
      agent.id.incarnation = ++incarnations_;
      agent.link = {};
      agent.secrets.Clear();
    }
    offer.set_incarnation(agent.id.incarnation);
    *offer.mutable_receipt() = agent.link.Receipt();
    *offer.mutable_secrets() = agent.secrets;
    offer.set_resumes(offer.receipt().received() > 0);
    const absl::Status accepted = CheckOffer(state(), offer);
    if (absl::IsFailedPrecondition(accepted) || absl::IsAborted(accepted)) Drop(agent);
    if (!accepted.ok()) return;
    agent.connected = agent.attached = true;
    Feed(NodeJoined{offer});
    for (const wire::AgentMessage& again : agent.link.unconfirmed()) Transmit(agent, again);
  }

  static void Drop(Agent& agent) {
    agent.connected = agent.attached = false;
    for (const auto& [id, process] : std::exchange(agent.processes, {})) process->Die(SIGKILL);
  }

  // It is no fault, so it must change no job's outcome. What was on its way is lost with it.
  void DropConnection(Tally& tally) {
    Agent& agent =
        std::next(agents_.begin(), dice_.Roll(0, static_cast<int>(agents_.size()) - 1))->second;
    if (!agent.attached || !ControllerRuns() || IsCutOff(agent.id.node)) return;
    absl::StrAppend(&trace_, absl::FormatDuration(tick_ * kTick), " the connection of ",
                    agent.id.node, " drops\n");
    tally["connections dropped under a job"] += agent.processes.empty() ? 0 : 1;
    agent.attached = false;
    agent.back_at = tick_ + dice_.Roll(0, kTicksPerSecond);
    std::erase_if(to_controller_, [&](const auto& entry) {
      const auto* message = std::get_if<FromAgent>(&entry.second);
      return message != nullptr && message->agent == agent.id;
    });
    to_agents_[agent.id.node].clear();
    Feed(AgentDisconnected{agent.id});
  }

  void Strike() {
    if (tick_ != disaster_start_ || disaster_ == Disaster::kNone) return;
    absl::StrAppend(&trace_, absl::FormatDuration(tick_ * kTick), " disaster ",
                    static_cast<int>(disaster_), " until ",
                    absl::FormatDuration(disaster_end_ * kTick), "\n");
    if (disaster_ == Disaster::kCancel && ControllerRuns() && !state().jobs.empty())
      Feed(JobCancelled{state().jobs.begin()->first});
    if (disaster_ != Disaster::kAgentDeath) return;
    Drop(agents_.at("n0"));
    if (ControllerRuns()) Feed(AgentDisconnected{agents_.at("n0").id});
    // This is its sweeper's word, which may never come.
    for (const int tick : Arrivals("n0")) ToController(tick, AgentLeft{agents_.at("n0").id});
  }

  void RunNode(Agent& agent) {
    const std::string& node = agent.id.node;
    for (const auto& [id, process] : agent.processes) process->Tick();
    if (node == "n0" && (During(Disaster::kAgentPause) || During(Disaster::kAgentDeath))) return;
    if (!IsCutOff(node) && hung_up_.contains(agent.id)) Drop(agent);
    const bool tries = agent.back_at ? tick_ >= *agent.back_at : dice_.Roll(0, 9) == 0;
    if (!agent.attached && !IsCutOff(node) && ControllerRuns() && tries) {
      agent.back_at.reset();
      Join(agent);
    }
    if (!agent.connected) return;

    for (const Commands::ToAgent& arrived : Due(to_agents_[node])) {
      if (arrived.agent == agent.id && !IsCutOff(node) && !agent.back_at)
        Obey(agent, arrived.command);
    }
    std::erase_if(agent.processes,
                  [&](const auto& entry) { return entry.second->ticks_to_reap == 0; });
    for (auto& [id, process] : agent.processes) Supervise(agent, *process);
    if ((tick_ + agent.id.incarnation) % 6 != 0) return;
    wire::AgentMessage message;
    for (const auto& [id, process] : agent.processes)
      *message.mutable_heartbeat()->add_processes() = process->ReadVitals(Now());
    *message.mutable_heartbeat()->mutable_receipt() = agent.link.Receipt();
    Transmit(agent, message);
  }

  void Supervise(Agent& agent, Process& process) {
    for (wire::ProcessEvent& event : std::exchange(process.outbox, {}))
      SendEvent(agent, std::move(event));
    if (!process.exit) return;
    wire::ProcessEvent event;
    event.set_process(process.id);
    if (process.ticks_to_reap < 0) {
      process.ticks_to_reap = dice_.Roll(2, 30);
      *event.mutable_exit() = *process.exit;
      *event.mutable_exit()->mutable_findings()->mutable_vitals() = process.ReadVitals(Now());
    } else if (--process.ticks_to_reap == 0) {
      event.set_reaped(true);
    }
    if (event.kind_case() != wire::ProcessEvent::KIND_NOT_SET) SendEvent(agent, std::move(event));
  }

  void Obey(Agent& agent, const wire::AgentCommand& command) {
    if (command.has_receipt()) {
      for (const wire::AgentMessage& again : agent.link.Confirm(command.receipt()))
        Transmit(agent, again);
    }
    if (!agent.link.Accept(command.number())) return;
    if (command.has_launch()) Launch(agent, command.launch());
    if (command.has_examine()) Examine(agent, command.examine());
    if (agent.processes.contains(command.reset().process()))
      agent.processes.at(command.reset().process())->wanted_attempt = command.reset().attempt();
    if (agent.processes.contains(command.stop())) agent.processes.at(command.stop())->Die(SIGKILL);
    for (const auto& [id, request] : command.deliver().requests()) {
      if (agent.processes.contains(id))
        agent.processes.at(id)
            ->responses.emplace_back(command.deliver().response())
            .set_id(request);
    }
  }

  void Launch(Agent& agent, const wire::Launch& launch) {
    for (const auto& [id, other] : agent.processes) {
      Require(launch.slot() < 0 || other->slot != launch.slot() || other->ticks_to_reap == 0,
              "a slot was booked twice");
    }
    const auto record = FindJob(state(), launch.assignment().job());
    Require(launch.env().contains("SECRET") || !record.ok() || (*record)->ended(),
            "a process was launched without its job's secret");
    const auto process = std::make_shared<Process>(launch, agent.id.node, Now());
    agent.processes[process->id] = process;
    Job& job = *std::ranges::find(jobs_, launch.assignment().job(), &Job::id);
    launch.program() == "rescuer" ? job.AdoptRescuer(*process) : job.Adopt(process);
  }

  void Examine(Agent& agent, const wire::Examine& request) {
    wire::AgentMessage message;
    wire::Findings& findings = *message.mutable_findings();
    findings.set_id(request.id());
    for (auto& [id, process] : agent.processes) {
      for (wire::ProcessEvent& event : std::exchange(process->outbox, {}))
        SendEvent(agent, std::move(event));
      if (std::ranges::count(request.processes(), id) > 0)
        *findings.add_processes()->mutable_vitals() = process->ReadVitals(Now());
    }
    for (const wire::Examine::Peer& peer : request.peers()) {
      if (!Reachable(agent.id.node, peer.node()))
        *findings.add_unreachable()->mutable_peer() = peer;
    }
    Transmit(agent, agent.link.Send(std::move(message)));
  }

  // Whether a fault of the cluster can rightly have led to this error.
  bool FitsDisaster(const v1::Error& error) const {
    std::set<std::string> nodes;
    for (const v1::ActorRef& culprit : error.culprits()) nodes.insert(culprit.node());
    if (error.kind() == v1::Error::NODE_LOST) {
      return (disaster_ == Disaster::kAgentDeath || disaster_ == Disaster::kNodeCutOff) &&
             error.evidence().fields().at("node").string_value() == "n0" &&
             nodes.size() == nodes.count("n0");
    }
    // The only node that kept a secret may be the one that is lost.
    if (error.kind() == v1::Error::UNSCHEDULABLE)
      return !crashes_.empty() &&
             (disaster_ == Disaster::kAgentDeath || disaster_ == Disaster::kNodeCutOff);
    // A node that has just come back leaves no evidence of having been the cause.
    return error.kind() == v1::Error::NETWORK_FAULT &&
           (disaster_ == Disaster::kLinkCut ? nodes == std::set<std::string>{"n0", "n1"}
                                            : disaster_ == Disaster::kNodeCutOff && nodes.empty());
  }

  void RequireRightBlame(const Job& job, const v1::Error& error) const {
    const Expectation& expected = job.expectation();
    std::set<std::string> culprits;
    for (const v1::ActorRef& culprit : error.culprits()) culprits.insert(LabelOf(culprit));
    Require(
        FitsDisaster(error) || (error.kind() == expected.kind && culprits == expected.culprits),
        absl::StrCat(job.id(), " had ", v1::Error::Kind_Name(error.kind()), " of {",
                     absl::StrJoin(culprits, " "), "}, not ", v1::Error::Kind_Name(expected.kind),
                     " of {", absl::StrJoin(expected.culprits, " "), "}"));
  }

  std::string Judge(const Job& job, const JobRecord& record) const {
    const std::vector<v1::Error>& incidents = record.recovery.incidents;
    for (const v1::Error& incident : incidents) RequireRightBlame(job, incident);
    Require(incidents.size() <= 1 || disaster_ > Disaster::kCancel, "one fault was two incidents");
    if (!record.error) {
      const bool cancelled = record.state == JobState::kCancelled;
      Require(cancelled ? disaster_ == Disaster::kCancel
                        : job.expectation().culprits.empty() || !incidents.empty(),
              job.id() + " had a fault and no error");
      if (cancelled || incidents.empty()) return std::string(StateName(record.state));
      Require(std::ranges::all_of(incidents, &v1::Error::has_recovery), "a recovery has no cost");
      return "recovered from " + v1::Error::Kind_Name(incidents.front().kind());
    }
    // It was accepted while no agent was there, and the controller died before one came.
    if (record.error->kind() == v1::Error::UNSCHEDULABLE && !ever_kept_.contains(job.id()) &&
        crashes_.size() > 1)
      return "secrets lost";
    RequireRightBlame(job, *record.error);
    Require(job.was_rescued() || record.finished_steps == 0 || disaster_ >= Disaster::kCancel ||
                record.error->culprits_size() > 1,
            "a job failed with its finished steps unsaved");
    Require(incidents.empty() || disaster_ > Disaster::kCancel, "a recovery failed");
    return v1::Error::Kind_Name(record.error->kind());
  }

  Dice dice_;
  std::string& trace_;
  const int loss_percent_;
  const int most_delay_;
  const bool recovers_;
  Disaster disaster_ = Disaster::kNone;
  int disaster_start_ = 0;
  int disaster_end_ = 0;

  std::set<int> crashes_;
  std::set<int> drops_;
  int restart_at_ = -1;

  int tick_ = 0;
  Controller controller_;
  std::multimap<int, Event> submissions_;
  std::map<std::string, Agent> agents_;
  int64_t incarnations_ = 0;
  std::list<Job> jobs_;
  std::multimap<int, Event> to_controller_;
  std::map<std::string, std::multimap<int, Commands::ToAgent>> to_agents_;
  std::set<AgentId> hung_up_;
  // The jobs whose secrets were sent to an agent.
  std::set<std::string> ever_kept_;
  // By file, when its error was.
  std::map<std::string, google::protobuf::Timestamp> errors_;
};

}  // namespace

std::string Simulate(int seed, Tally& tally, std::string& trace) {
  return std::string(Catch([&] { Cluster(seed, trace).Run(tally); }).message());
}

}  // namespace rankherd::simulation
