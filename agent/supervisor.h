// Supervisor executes the controller's commands, and owns the processes that they launch.
#pragma once

#include <functional>
#include <future>
#include <list>
#include <map>
#include <memory>
#include <string>

#include "agent/agent_server.h"
#include "agent/gpu_leak_checker.h"
#include "agent/inspector.h"
#include "agent/supervised_process.h"

namespace rankherd {

// The agent's objects that outlive a session with the controller.
struct NodeResources {
  const Node& node;
  LogStore& logs;
  GpuLeakChecker& slots;
  SaveRoster& roster;
};

class Supervisor {
 public:
  Supervisor(const NodeResources& resources, Uplink& uplink);
  // Kills the processes, and waits for them.
  ~Supervisor();

  // Executes a command without blocking. All calls must come from one thread. That thread must
  // outlive the processes, because Linux signals a child when the thread that started it exits.
  void Execute(const wire::AgentCommand& command);

  // The remaining public methods are thread-safe.
  void AddVitals(wire::Heartbeat& heartbeat);
  // Renews each process's lease, reports changed slots and closes expired listeners. Call this once
  // a second.
  void RunPeriodicTasks();
  // Adds the slots that are currently set aside to `offer`. Later changes are sent as SlotNews.
  void AddSetAside(wire::NodeOffer& offer);

 private:
  using ProcessMap = std::map<int64_t, std::shared_ptr<SupervisedProcess>>;

  // Returns the processes that have not been reaped.
  ProcessMap Processes();
  std::shared_ptr<SupervisedProcess> Find(int64_t id);

  // Runs a slow task on its own thread, so that it cannot delay a later command to stop a process.
  void InBackground(std::function<void()> task);
  void Launch(const wire::Launch& launch);
  absl::StatusOr<std::unique_ptr<SupervisedProcess>> Start(wire::Launch launch,
                                                           std::function<void()> after_reaping);
  void FetchAndDeliver(wire::AgentCommand::Deliver delivery);
  void Deliver(const wire::AgentCommand::Deliver& delivery);
  void Examine(const wire::Examine& request, const std::string& host);
  void Inspect(const wire::Inspect& request);
  void ReadLog(const wire::AgentCommand::ReadLog& request);
  void SendSlotNews();

  const NodeResources resources_;
  Uplink& uplink_;
  Inspector inspector_;
  SnapshotStore snapshots_;
  GatherCache gathers_;
  AgentServer server_;
  std::stop_source stop_;
  // The reason last sent to the controller for each slot that is set aside. This is accessed only
  // inside GpuLeakChecker::ReportChanges(), under the GpuLeakChecker's lock.
  std::map<int, std::string> set_aside_;

  absl::Mutex mutex_;
  ProcessMap processes_ ABSL_GUARDED_BY(mutex_);

  // Only the thread that calls Execute() uses the members below.
  std::string latest_job_;
  std::string latest_host_;
  std::list<std::future<void>> background_;
};

}  // namespace rankherd
