// Carries out the controller's commands, and keeps the processes that they have launched.
#pragma once

#include <functional>
#include <future>
#include <list>
#include <map>
#include <memory>
#include <string>

#include "agent/inspector.h"
#include "agent/slot_guard.h"
#include "agent/supervised_process.h"

namespace rankherd {

// What outlasts a session.
struct Facilities {
  const Node& node;
  LogStore& logs;
  SlotGuard& slots;
  SaveRoster& roster;
};

class Supervisor {
 public:
  Supervisor(const Facilities& facilities, Uplink& uplink);
  // Kills the processes, and waits for them.
  ~Supervisor();

  // For one thread, which must last as long as the processes. It does not block.
  void Execute(const wire::AgentCommand& command);

  // The rest are thread-safe.
  void AddVitals(wire::Heartbeat& heartbeat);
  // Due once a second.
  void KeepHouse();
  // Adds the slots that are set aside, of which later news is then sent.
  void AddSetAside(wire::NodeOffer& offer);

 private:
  using ProcessMap = std::map<int64_t, std::shared_ptr<SupervisedProcess>>;

  // Of those that have not been reaped.
  ProcessMap Processes();
  std::shared_ptr<SupervisedProcess> Find(int64_t id);

  // For what may take a while, and must not hold up a stop.
  void InBackground(std::function<void()> task);
  void Launch(const wire::Launch& launch);
  void Deliver(const wire::AgentCommand::Deliver& delivery);
  void Examine(const wire::Examine& request, const std::string& host);
  void Inspect(const wire::Inspect& request);
  void ReadLog(const wire::AgentCommand::ReadLog& request);
  void SendSlotNews();

  const Facilities facilities_;
  Uplink& uplink_;
  Inspector inspector_;
  // What the controller has been told. The guard's lock covers it.
  std::map<int, std::string> set_aside_;

  absl::Mutex mutex_;
  ProcessMap processes_ ABSL_GUARDED_BY(mutex_);

  // For the thread that executes commands.
  std::string latest_job_;
  std::string latest_host_;
  std::list<std::future<void>> background_;
};

}  // namespace rankherd
