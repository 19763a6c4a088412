#include "tests/simulation/job.h"

#include <algorithm>
#include <csignal>

namespace rankherd::simulation {
namespace {

constexpr int kSteps = 3;
// Longer than every timeout but that of storage.
constexpr int kLongTicks = 250;

bool IsOfCollectives(Mishap mishap) { return mishap >= Mishap::kDeviceStall; }

absl::Status ConnectionLost() {
  return ToStatus(MakeError(v1::Error::NETWORK_FAULT, "connection reset"),
                  absl::StatusCode::kUnavailable);
}

}  // namespace

Job::Job(std::string id, int most_slots, Mishap mishap, bool recovers, Dice& dice,
         Reachable reachable)
    : id_(std::move(id)),
      dice_(dice),
      reachable_(std::move(reachable)),
      on_stream_(mishap == Mishap::kDeviceStall || mishap == Mishap::kWrongShapeKillsAnother ||
                 dice.Roll(0, 1) == 0),
      mishap_(mishap),
      mishap_step_(dice.Roll(1, kSteps)) {
  gang_sizes_["rollout"] = dice.Roll(1, 2);
  gang_sizes_["policy"] = dice.Roll(2, std::min(6, most_slots - gang_sizes_["rollout"]));
  submission_.set_name(id_);
  submission_.set_driver("driver");
  submission_.mutable_recovery()->set_max_restarts(recovers ? 3 : 0);
  submission_.mutable_recovery()->set_fragile_phase("train");
  submission_.mutable_recovery()->set_rescuer("rescuer");
  submission_.mutable_recovery()->set_rescues_after_errors(true);
  (*submission_.mutable_secrets())["SECRET"] = "hunter2";
  for (const auto& [gang, size] : gang_sizes_) {
    submission_.add_reservations()->set_gang(gang);
    submission_.mutable_reservations()->rbegin()->set_slots(size);
    submission_.mutable_reservations()->rbegin()->set_holds_state(gang == "policy");
  }
  wire::Submission::Timeouts& timeouts = *submission_.mutable_timeouts();
  timeouts.mutable_progress()->set_seconds(dice.Roll(2, 8));
  timeouts.mutable_frozen()->set_seconds(dice.Roll(4, 8));
  timeouts.mutable_node()->set_seconds(dice.Roll(4, 8));

  groups_["dp"].members = groups_["tp"].members = Ranks("policy");
  groups_["weights"].members = Ranks("rollout");
  groups_["weights"].members.emplace_back("policy/0");
  const std::string gang = dice.Roll(0, 2) == 0 ? "rollout" : "policy";
  victim_ = !IsOfCollectives(mishap) && dice.Roll(0, 4) == 0
                ? "driver/0"
                : Ranks(gang)[dice.Roll(0, gang_sizes_[gang] - 1)];
}

std::vector<std::string> Job::Ranks(const std::string& gang) const {
  std::vector<std::string> labels(gang_sizes_.at(gang));
  for (size_t rank = 0; rank < labels.size(); ++rank) labels[rank] = absl::StrCat(gang, "/", rank);
  return labels;
}

void Job::Adopt(const std::shared_ptr<Process>& process) {
  if (auto earlier = std::exchange(processes_[process->label()], process)) {
    if (earlier->attempt == process->attempt && (process->attempt == 0 || !earlier->exit))
      throw std::logic_error(process->label() + " was launched twice");
    replaced_.push_back(std::move(earlier));
  }
  if (!expectation_.culprits.empty()) mishap_ = Mishap::kNone;
  process->ThenWork(dice_.Roll(0, 10), /*advancing=*/false);
  if (process->gang == "driver") {
    ScriptDriver(*process);
    return;
  }
  process->ThenDo([worker = process.get()] {
    worker->Report().set_listening(worker->node);
    worker->Report().set_role(worker->gang);
  });
}

void Job::AdoptRescuer(Process& rescuer) {
  rescuer.ThenAsk(
      [](wire::Request& request) { request.mutable_spawn_gang()->set_name("policy"); },
      [this](const wire::Response& response) {
        if (response.gang_ready().addresses().empty() || std::exchange(was_rescued_, true))
          throw std::logic_error("a rescue had no survivors, or was not the first");
      });
  rescuer.ThenWork(dice_.Roll(0, 50));
  rescuer.ThenDo([&rescuer] {
    rescuer.Report().set_succeeded(true);
    rescuer.Die(0);
  });
}

void Job::ScriptDriver(Process& driver) {
  driver.ThenDo([this, &driver] { driver.Report().set_error_file(id_); });
  for (const auto& [gang, size] : gang_sizes_) {
    driver.ThenAsk(
        [gang = gang](wire::Request& request) { request.mutable_spawn_gang()->set_name(gang); });
  }
  // One is built twice, so that it has an earlier epoch.
  for (const std::string name : {"dp", "dp", "tp", "weights"}) {
    driver.ThenAsk([this, name](wire::Request& request) {
      wire::CreateGroup& group = *request.mutable_create_groups()->add_groups();
      group.set_name(name);
      for (const std::string& label : groups_.at(name).members) {
        wire::CreateGroup::Member& member = *group.add_members();
        member.set_gang(processes_.at(label)->gang);
        member.set_rank(processes_.at(label)->rank);
      }
    });
  }
  ScriptCall(driver, {"policy", "rollout"}, "create", 0);
  if (driver.attempt > 0) driver.ThenDo([&driver] { driver.Report().mutable_recovered(); });
  for (int step = 1; step <= kSteps; ++step) {
    if (step == mishap_step_ && victim_ == "driver/0") ScriptMishap(driver);
    ScriptCall(driver, {"policy"}, "backward", step);
    ScriptCall(driver, {"policy", "rollout"}, "sync", step);
    driver.ThenDo(
        [&driver, step] { driver.Report().mutable_note()->mutable_step()->set_step(step); });
  }
  driver.ThenDo([&driver] {
    driver.Report().set_succeeded(true);
    driver.Die(0);
  });
}

void Job::ScriptCall(Process& driver, const std::vector<std::string>& gangs,
                     const std::string& method, int step) {
  driver.ThenDo([=, this, &driver] {
    for (const std::string& gang : gangs) {
      const int64_t call = ++calls_;
      for (const std::string& label : Ranks(gang)) {
        Process* worker = processes_.at(label).get();
        ++driver.activity.calls;
        in_flight_.push_back({&driver, worker, driver.attempt,
                              [=, this] { ScriptMethod(*worker, method, step, call); }});
      }
    }
    driver.SetWait(wire::Vitals::REPLIES);
  });
  driver.Then([&driver] { return driver.activity.calls == driver.activity.replies; });
  driver.ThenDo([&driver] { driver.SetWait(wire::Vitals::NONE); });
}

void Job::ScriptMethod(Process& worker, const std::string& method, int step, int64_t call) {
  ++worker.activity.calls;
  worker.activity.role = worker.gang;
  worker.activity.method = method;
  worker.activity.call = call;
  worker.Publish();

  // By group and label.
  std::vector<std::pair<std::string, std::string>> collectives;
  if (method == "backward") collectives = {{"dp", "head"}, {"dp", "embedding"}, {"tp", "norm"}};
  const bool syncs = worker.gang == "rollout" || worker.rank == 0;
  if (method == "sync" && syncs) collectives = {{"weights", "embedding"}, {"weights", "head"}};
  if (method == "create") {
    if (worker.gang == "policy") ScriptJoin(worker, "dp");
    if (worker.gang == "policy") ScriptJoin(worker, "tp");
    if (syncs) ScriptJoin(worker, "weights");
  }
  const bool unlucky = worker.label() == victim_ && step == mishap_step_ &&
                       (method == "backward" || worker.gang == "rollout");
  const int when = unlucky ? dice_.Roll(0, static_cast<int>(collectives.size()) - 1) : -1;
  for (int i = 0; i < std::ssize(collectives); ++i) {
    worker.ThenWork(dice_.Roll(0, 6));
    if (i == when) ScriptMishap(worker);
    ScriptCollective(worker, collectives[i].first, collectives[i].second, i == when);
  }
  worker.ThenDo([this, &worker, call] {
    ++worker.activity.replies;
    worker.activity.returned_call = call;
    worker.Publish();
    Process* driver = processes_.at("driver/0").get();
    in_flight_.push_back({&worker, driver, worker.attempt, [driver] {
                            if (++driver->activity.replies == driver->activity.calls)
                              driver->activity.wait = wire::Vitals::NONE;
                            driver->Publish();
                          }});
  });
}

void Job::ScriptJoin(Process& worker, const std::string& group) {
  const auto contribute = [&worker, group](int64_t epochs_ago, const char* data) {
    return [&worker, group, epochs_ago, data](wire::Request& request) {
      request.mutable_contribution()->set_group(group);
      request.mutable_contribution()->set_epoch(worker.lanes.at(group).key.epoch - epochs_ago);
      request.mutable_contribution()->set_data(data);
    };
  };
  worker.ThenAsk([group](wire::Request& request) { request.set_join_group(group); },
                 [this, &worker, group](const wire::Response& response) {
                   worker.lanes[group] = {.key = {.epoch = response.membership().epoch()},
                                          .on_stream = static_cast<uint8_t>(on_stream_),
                                          .started = 1,
                                          .reached = 1,
                                          .completed = 1};
                 });
  if (group == "dp" && dice_.Roll(0, 3) == 0) {
    worker.ThenAsk(contribute(1, "stale"), [this](const wire::Response& response) {
      if (response.outcome().code() == 0) throw std::logic_error("a stale epoch was accepted");
      ++stale_messages_refused_;
    });
  }
  worker.ThenAsk(contribute(0, "fresh"), [this, group](const wire::Response& response) {
    if (std::ranges::count(response.gathered().data(), "fresh") !=
        std::ssize(groups_.at(group).members)) {
      throw std::logic_error("the rendezvous gave the wrong data");
    }
  });
}

void Job::ScriptCollective(Process& worker, const std::string& group, const std::string& label,
                           bool afflicted) {
  const Mishap mishap = afflicted && IsOfCollectives(mishap_) ? mishap_ : Mishap::kNone;
  if (mishap == Mishap::kDeviceStall) {
    worker.ThenDo([this] { Expect(v1::Error::WORKER_HUNG); });
  } else if (mishap != Mishap::kNone) {
    worker.ThenDo([this, group] { Expect(v1::Error::COLLECTIVE_MISMATCH, group); });
  }
  if (mishap == Mishap::kSkip) return;
  worker.ThenDo([=, this, &worker] {
    LaneCell& lane = worker.lanes.at(group);
    const bool wrong = mishap == Mishap::kWrongShape || mishap == Mishap::kWrongShapeKillsAnother;
    RecordCell record = {.sequence = ++lane.started,
                         .digest = label.size() * 2 + (wrong ? 1 : 0),
                         .call = worker.activity.call};
    record.group = group;
    record.label = label;
    lane.oldest = lane.unagreed = record;
    lane.awaited = 1;
    if (mishap != Mishap::kDeviceStall) {
      lane.reached = lane.started;
      groups_.at(group).entered[{lane.key.epoch, lane.started}][worker.label()] = record.digest;
    }
    worker.Publish();
  });
  worker.Then([this, &worker, group] { return AdvanceCollective(worker, group); });
}

bool Job::AdvanceCollective(Process& worker, const std::string& group_name) {
  Group& group = groups_.at(group_name);
  LaneCell& lane = worker.lanes.at(group_name);
  const std::map<std::string, uint64_t>& entered = group.entered[{lane.key.epoch, lane.started}];
  for (const std::string& label : group.members) {
    const Process& member = *processes_.at(label);
    // The victims of a death report at once, before its agent can.
    if (member.exit && !worker.failed) worker.Fail(ConnectionLost());
    if (!member.runs() || !reachable_(worker.node, member.node) || !entered.contains(label))
      return false;
  }
  if (std::ranges::any_of(entered,
                          [&](const auto& entry) { return entry.second != lane.oldest.digest; })) {
    if (mishap_ != Mishap::kWrongShapeKillsAnother || worker.label() == victim_ || worker.failed)
      return false;
    worker.Fail(ToStatus(MakeError(v1::Error::DEVICE_ERROR, "an illegal memory access")));
    if (dice_.Roll(0, 1) == 0) worker.outbox.pop_back(), worker.Die(SIGSEGV);
    return false;
  }
  if (worker.failed) return false;
  lane = {.key = lane.key,
          .on_stream = lane.on_stream,
          .started = lane.started,
          .reached = lane.started,
          .completed = lane.started};
  worker.Publish();
  return true;
}

void Job::ScriptMishap(Process& victim) {
  const auto strike = [&](v1::Error::Kind kind, const std::function<void()>& deed) {
    victim.ThenDo([=, this] { Expect(kind), deed(); });
    victim.ThenHang();
  };
  if (mishap_ == Mishap::kSlowRank) victim.ThenWork(kLongTicks);
  if (mishap_ == Mishap::kLongWrite) {
    victim.ThenDo(
        [&victim] { victim.activity.declared.limit = wire::Vitals::IO, victim.Publish(); });
    victim.ThenWork(kLongTicks, /*advancing=*/false);
    victim.ThenDo([&victim] { victim.activity.declared = {}, victim.Publish(); });
  }
  if (mishap_ == Mishap::kSuspension) victim.ThenDo([this] { suspended_for_ = 0; });
  if (mishap_ == Mishap::kCrash)
    strike(v1::Error::WORKER_CRASHED, [&victim] { victim.Die(SIGSEGV); });
  if (mishap_ == Mishap::kOomKill)
    strike(v1::Error::OUT_OF_MEMORY, [&victim] { victim.Die(SIGKILL, true); });
  if (mishap_ == Mishap::kException)
    strike(v1::Error::ACTOR_EXCEPTION, [&victim] { victim.Fail(absl::InternalError("no")); });
  if (mishap_ == Mishap::kStop)
    strike(v1::Error::WORKER_FROZEN, [&victim] { victim.stopped = true; });
  if (mishap_ == Mishap::kWedge)
    strike(v1::Error::WORKER_FROZEN, [&victim] { victim.wedged = true; });
  if (mishap_ == Mishap::kHang) strike(v1::Error::WORKER_HUNG, [] {});
}

void Job::Expect(v1::Error::Kind kind, const std::string& group) {
  expectation_ = {kind, {victim_}};
  if (!group.empty() && groups_.at(group).members.size() == 2) {
    expectation_.culprits.insert(groups_.at(group).members.begin(),
                                 groups_.at(group).members.end());
  }
}

void Job::Tick() {
  in_flight_.remove_if([this](const Message& message) {
    if (message.attempt != message.to->attempt) return true;
    if (message.to->exit && !message.from->failed && message.from->gang == "driver")
      message.from->Fail(ConnectionLost());
    if (!message.to->runs() || !reachable_(message.from->node, message.to->node)) return false;
    message.deliver();
    return true;
  });
  if (suspended_for_ < 0) return;
  // One process after another is stopped, and much later continued.
  int turn = 0;
  for (const auto& [label, process] : processes_) {
    process->stopped = suspended_for_ >= turn && suspended_for_ < 2 * kLongTicks + turn;
    turn += 2;
  }
  ++suspended_for_;
}

}  // namespace rankherd::simulation
