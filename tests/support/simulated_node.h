// An agent that speaks the real protocol over its own connection, and only pretends to run
// processes.
#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "common/rpc/rpc.h"
#include "common/rpc/sequencer.h"

namespace rankherd {

// What the nodes share.
struct SimulatedCluster {
  std::string token;
  // Of each node.
  int slots = 0;
  // In each worker.
  std::vector<std::string> roles;
  // If this is not 0, it is the number of a job's ranks that build groups. Their tp is `slots`.
  int ranks_in_groups = 0;

  // The workers that have built all of their groups, and the bytes of all commands.
  std::atomic<int> connected = 0;
  std::atomic<int64_t> received_bytes = 0;
  std::atomic<bool> has_gang = false;
  std::atomic<bool> has_groups = false;
  std::atomic<int> welcomed = 0;
  std::atomic<int> workers = 0;
  std::atomic<int64_t> heartbeats = 0;
};

// A driver spawns the gang "policy", whose workers are then busy in three groups for ever.
// Thread-safe. It must never be destroyed.
class SimulatedNode {
 public:
  SimulatedNode(int index, SimulatedCluster& cluster);

  // It resumes if it has been connected before.
  void Connect(const std::string& controller);
  void Beat();
  // A driver of this node finishes a step.
  void FinishStep();
  // A driver of this node creates its groups.
  void CreateGroups();
  // The node's workers begin to join the groups that their driver has created.
  void JoinGroups();

 private:
  class Stream;
  struct Worker {
    int rank = 0;
    int requests = 0;
    int64_t epoch = 0;
  };

  void Obey(const wire::AgentCommand& command) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Launch(const wire::Launch& launch) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Deliver(const wire::AgentCommand::Deliver& delivery) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Sends the worker's next request for its groups, if it has one left.
  void GoOnConnecting(int64_t process) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Report(int64_t process, const wire::Report& report) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Send(wire::AgentMessage message) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  SimulatedCluster& cluster_;
  absl::Mutex mutex_;
  wire::NodeOffer offer_ ABSL_GUARDED_BY(mutex_);
  Stream* stream_ ABSL_GUARDED_BY(mutex_) = nullptr;
  Sequencer<wire::AgentMessage> link_ ABSL_GUARDED_BY(mutex_);
  wire::Heartbeat heartbeat_ ABSL_GUARDED_BY(mutex_);
  std::vector<int64_t> drivers_ ABSL_GUARDED_BY(mutex_);
  std::map<int64_t, Worker> workers_ ABSL_GUARDED_BY(mutex_);
  int64_t beats_ ABSL_GUARDED_BY(mutex_) = 0;
  int step_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace rankherd
