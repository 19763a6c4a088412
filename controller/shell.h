// Feeds the state machine one event at a time, with the real clock, and carries out its commands.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "absl/random/random.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "common/mailbox.h"
#include "controller/core.h"

namespace rankherd {

// The shell's handle on one agent's stream.
struct AgentConnection {
  Mailbox<wire::AgentCommand> outbox;
  // Must not block.
  std::function<void()> hang_up;
};

// Thread-safe.
class ControllerShell {
 public:
  ~ControllerShell();

  // `connection` is in use until Detach().
  absl::StatusOr<AgentId> Attach(const wire::NodeOffer& offer, AgentConnection& connection);
  void Receive(const AgentId& agent, wire::AgentMessage message);
  void Detach(const AgentId& agent);

  absl::StatusOr<std::string> Submit(const wire::Submission& submission);
  absl::Status Cancel(const std::string& id);
  absl::StatusOr<v1::ClusterStatus> Describe(const std::string& id);
  absl::StatusOr<wire::JobUpdate> Watch(const wire::WatchRequest& request);
  absl::StatusOr<wire::LogChunk> ReadLog(const wire::LogRequest& request);
  absl::StatusOr<wire::Stacks> ReadStacks(const std::string& id);

  void AdvanceClock();

 private:
  void Step(const Event& event) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Past the state machine, for a question that changes nothing. False if the node is lost.
  bool Ask(const std::string& node, wire::AgentCommand question)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Those that come in time.
  std::vector<wire::AgentMessage> AwaitAnswers(int64_t question, size_t count)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void WriteError(Commands::AppendError append) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  absl::Mutex mutex_;
  ClusterState state_ ABSL_GUARDED_BY(mutex_);
  std::map<AgentId, AgentConnection*> agents_ ABSL_GUARDED_BY(mutex_);
  int64_t last_incarnation_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::BitGen random_ ABSL_GUARDED_BY(mutex_);
  // Negative, so that none is taken for one of the state machine's inquests.
  int64_t last_question_ ABSL_GUARDED_BY(mutex_) = 0;
  std::map<int64_t, std::vector<wire::AgentMessage>> answers_ ABSL_GUARDED_BY(mutex_);

  // A run folder may be on storage that hangs, so each error is written by a thread of its own,
  // which is waited for only a little while.
  struct ErrorWrite {
    std::shared_ptr<absl::Notification> done;
    absl::Time deadline;
  };
  std::map<JobNumber, ErrorWrite> error_writes_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rankherd
