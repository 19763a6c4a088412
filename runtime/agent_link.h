// A supervised process's line to its agent, and through it to the controller.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <optional>

#include "absl/container/node_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "common/os/socket_link.h"
#include "rankherd/wire/control.pb.h"

namespace rankherd {

// Thread-safe. It ends this process when the agent says so, and its descendants too when the agent
// goes or stays silent.
class AgentLink {
 public:
  enum class Part : uint8_t { kDriver, kWorker, kEither };

  // Sets this process up, and starts its heartbeat; a second call only checks `part`. Null, with
  // the reason told, unless an agent of this protocol started the process for that part.
  static AgentLink* OpenAs(Part part);

  // Null until then, and then valid for as long as the process lives.
  static AgentLink* Current();

  const wire::Assignment& assignment() const { return assignment_; }
  bool is_driver() const;

  void Send(const wire::Report& report);

  // Waits for the controller's answer. If the job ends first, so does this process.
  absl::StatusOr<wire::Response> Ask(wire::Request request);

  // Whether a signal, the agent or the controller has asked the job to save and stop.
  static bool winding_down();

  // Whether this worker is being reset, so that all waits and all long work should end.
  static bool interrupted();
  // Of the driver whose calls count.
  int attempt() const { return attempt_; }
  // `wake` runs on the link's thread, once the worker is interrupted and its communicators aborted.
  void OnReset(std::function<void()> wake);
  // For the main thread, once it has given up its call and its actors.
  void FinishReset();

  // Fails the job, unless this worker is interrupted.
  void ReportFault(const absl::Status& status);

  // `release` runs on the link's thread before the process ends or is reset. If it blocks, SIGKILL
  // follows. `renew` runs in FinishReset().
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
  int64_t next_id_ ABSL_GUARDED_BY(mutex_) = 1;
  absl::node_hash_map<int64_t, std::optional<wire::Response>> answers_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rankherd
