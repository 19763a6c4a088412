// A driver or a worker that follows a script, and writes the vitals that a real one would.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "agent/vitals_reader.h"
#include "common/status.h"

namespace rankherd::simulation {

struct Process {
  // Runs once in each tick, until it returns true.
  using Action = std::function<bool()>;

  Process(const wire::Launch& launch, std::string node, absl::Time now)
      : id(launch.process()),
        gang(launch.assignment().gang()),
        rank(launch.assignment().rank()),
        slot(launch.slot()),
        node(std::move(node)),
        reader(page, now),
        attempt(launch.assignment().attempt()),
        wanted_attempt(attempt) {}

  bool runs() const { return !exit && !stopped && !wedged; }
  std::string label() const { return absl::StrCat(gang, "/", rank); }

  void Tick() {
    if (!runs()) return;
    ++page->heartbeats;
    if (attempt != wanted_attempt) Reset();
    while (!script.empty() && runs() && script.front()()) script.pop_front();
  }

  void Reset() {
    attempt = wanted_attempt;
    script.clear();
    responses.clear();
    lanes.clear();
    activity = {};
    failed = false;
    Publish();
    Report().set_reset_for(attempt);
  }

  void Then(Action action) { script.push_back(std::move(action)); }
  void ThenDo(std::function<void()> deed) {
    Then([deed = std::move(deed)] { return deed(), true; });
  }
  void ThenWork(int ticks, bool advancing = true) {
    Then([this, ticks, advancing]() mutable {
      if (advancing) ++page->progress;
      return ticks-- <= 0;
    });
  }
  void ThenHang() {
    Then([] { return false; });
  }

  // The request is made when its turn comes.
  void ThenAsk(std::function<void(wire::Request&)> fill,
               std::function<void(const wire::Response&)> use = nullptr) {
    ThenDo([this, fill = std::move(fill)] {
      wire::Request& request = *Report().mutable_request();
      fill(request);
      request.set_id(++requests);
      SetWait(wire::Vitals::CONTROLLER);
    });
    Then([this, use = std::move(use)] {
      if (responses.empty()) return false;
      if (responses.size() > 1 || responses[0].id() != requests)
        throw std::logic_error(label() + " got a response twice");
      if (use) use(responses[0]);
      responses.clear();
      SetWait(wire::Vitals::NONE);
      return true;
    });
  }

  wire::Report& Report() {
    outbox.emplace_back().set_process(id);
    return *outbox.back().mutable_report();
  }

  void Fail(const absl::Status& status) {
    *Report().mutable_fault() = ToOutcome(status);
    failed = true;
  }

  void Die(int signal, bool oom_killed = false) {
    if (exit) return;
    exit.emplace().set_signal(signal);
    exit->set_oom_killed(oom_killed);
  }

  void SetWait(wire::Vitals::Wait wait) {
    activity.wait = wait;
    Publish();
  }

  void Publish() {
    page->activity.Store(activity);
    uint32_t used = 0;
    for (const auto& [group, lane] : lanes) page->lanes[used++].Store(lane);
    page->lanes_in_use = used;
    ++page->progress;
  }

  wire::Vitals ReadVitals(absl::Time now) {
    wire::Vitals vitals =
        reader.Read({.state = stopped ? 'T' : 'S', .exiting = exit.has_value()}, now);
    vitals.set_process(id);
    return vitals;
  }

  const int64_t id;
  const std::string gang;
  const int rank;
  const int slot;
  const std::string node;

  const std::shared_ptr<VitalsPage> page = std::make_shared<VitalsPage>();
  VitalsReader reader;
  ActivityCell activity;
  std::map<std::string, LaneCell> lanes;

  std::deque<Action> script;
  std::vector<wire::ProcessEvent> outbox;
  int64_t requests = 0;
  std::vector<wire::Response> responses;

  int attempt;
  int wanted_attempt;
  bool stopped = false;
  bool wedged = false;
  bool failed = false;
  std::optional<wire::Exit> exit;
  // -1 until its agent has seen the exit.
  int ticks_to_reap = -1;
};

}  // namespace rankherd::simulation
