// AgentLink connects a driver or a worker to its node's agent, and through that to the controller.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <optional>

#include "absl/container/node_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "common/os/socket_link.h"
#include "common/rpc/agent_client.h"
#include "rankherd/wire/control.pb.h"

namespace rankherd {

// This class is thread-safe. It ends the process when the agent says so. If the agent dies or stays
// silent for longer than the lease, it kills the process's descendants as well.
class AgentLink {
 public:
  enum class Part : uint8_t { kDriver, kWorker, kEither };

  // Initializes the process, connects to the agent, and starts the heartbeat. A second call only
  // checks `part`. It reports an error and returns null unless an agent with the same protocol
  // version started this process as `part`.
  static AgentLink* OpenAs(Part part);

  // Returns the link, or null before OpenAs(). The link is valid for as long as the process lives.
  static AgentLink* Current();

  const wire::Assignment& assignment() const { return assignment_; }
  bool is_driver() const;

  void Send(const wire::Report& report);

  // Sends a request to the controller, and waits for the answer. It returns ABORTED if the worker
  // is reset in the meantime. If the job ends first, the process exits.
  absl::StatusOr<wire::Response> Ask(wire::Request request);

  // Returns whether a signal, the agent or the controller has asked the job to save and stop.
  static bool winding_down();

  // Returns the controller's offer to move the job, if one has arrived since the last call.
  std::optional<wire::MoveOffer> TakeMoveOffer();

  // Returns a client of any agent of the job. A call to this node's own agent has no time limit,
  // because the controller notices if an agent is silent.
  AgentClient ClientOf(const wire::AgentAddress& agent, std::stop_token stop = {}) const;
  wire::AgentAddress own_agent() const;

  // Returns whether this worker is being reset for a recovery. If so, all waits and all long
  // computations should end early.
  static bool interrupted();
  // Returns the attempt number of the current driver. Calls from other attempts are dropped.
  int attempt() const { return attempt_; }
  // Sets a callback for the start of a reset. `wake` runs on the link's thread, after interrupted()
  // has become true and the worker's communicators have been aborted.
  void OnReset(std::function<void()> wake);
  // Reports that the reset is complete. The main thread calls this after it has left its current
  // call and destroyed its actors.
  void FinishReset();

  // Reports a fault of the job to the controller. It does nothing while this worker is being reset.
  void ReportFault(const absl::Status& status);

  // BeforeStop() sets a hook that runs on the link's thread before the process exits or is reset.
  // If that hook blocks, the process gets SIGKILL. AfterReset() sets a hook that runs in
  // FinishReset().
  void BeforeStop(void (*release)()) { release_ = release; }
  void AfterReset(void (*renew)()) { renew_ = renew; }

 private:
  AgentLink(SocketLink link, wire::Assignment assignment)
      : link_(std::move(link)),
        assignment_(std::move(assignment)),
        attempt_(assignment_.attempt()) {}

  static absl::Status Open();
  [[noreturn]] void FollowInstructions();
  void Follow(wire::Instruction instruction);
  void Interrupt(int attempt);

  const SocketLink link_;
  const wire::Assignment assignment_;
  std::atomic<int> attempt_;
  std::atomic<void (*)()> release_ = nullptr;
  std::atomic<void (*)()> renew_ = nullptr;
  absl::Mutex send_mutex_;
  absl::Mutex mutex_;
  std::function<void()> wake_ ABSL_GUARDED_BY(mutex_);
  std::optional<wire::MoveOffer> move_offer_ ABSL_GUARDED_BY(mutex_);
  int64_t next_id_ ABSL_GUARDED_BY(mutex_) = 1;
  absl::node_hash_map<int64_t, std::optional<wire::Response>> answers_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rankherd
