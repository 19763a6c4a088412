// Feeds the state machine one event at a time, with the real clock, and carries out its commands.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <thread>

#include "absl/random/random.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "common/mailbox.h"
#include "controller/core.h"

namespace rankherd {

using AgentOutbox = Mailbox<wire::AgentCommand>;

// Thread-safe.
class ControllerShell {
 public:
  ControllerShell();
  ~ControllerShell();

  // Commands for the node go to `outbox` until Detach().
  absl::Status Attach(const wire::NodeOffer& offer, AgentOutbox& outbox);
  void Receive(const wire::AgentMessage& message);
  void Detach(const std::string& node);

  absl::StatusOr<std::string> Submit(const wire::Submission& submission);
  absl::Status Cancel(const std::string& id);
  absl::StatusOr<v1::ClusterStatus> Describe(const std::string& id);
  absl::StatusOr<wire::JobUpdate> Watch(const wire::WatchRequest& request);
  absl::StatusOr<std::string> ReadLog(const wire::LogRequest& request);

  void AdvanceClock();

 private:
  void Step(const Event& event) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void WriteError(const Commands::AppendError& append);

  absl::Mutex mutex_;
  ClusterState state_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, AgentOutbox*> agents_ ABSL_GUARDED_BY(mutex_);
  absl::BitGen random_ ABSL_GUARDED_BY(mutex_);
  int64_t last_log_read_ ABSL_GUARDED_BY(mutex_) = 0;
  std::map<int64_t, std::optional<std::string>> log_reads_ ABSL_GUARDED_BY(mutex_);

  // Run folders may be on slow storage, so errors are written beside the state machine.
  int unwritten_errors_ ABSL_GUARDED_BY(mutex_) = 0;
  Mailbox<Commands::AppendError> errors_;
  std::jthread error_writer_;
};

}  // namespace rankherd
