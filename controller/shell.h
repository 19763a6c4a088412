// ControllerShell is the imperative shell around the controller's pure state machine. It applies
// one event at a time with the real clock, stores the changes, and only then carries out the
// commands.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/random/random.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "controller/core/core.h"
#include "controller/store.h"

namespace rankherd {

// AgentConnection is the shell's handle on one agent's stream. It is thread-safe. Its methods never
// block, and do nothing once the stream has ended.
class AgentConnection {
 public:
  virtual ~AgentConnection() = default;
  virtual void Send(std::vector<wire::AgentCommand> commands) = 0;
  virtual void HangUp() = 0;
};

// This class is thread-safe.
class ControllerShell {
 public:
  // `store` must outlive the shell. If it is null, the state is not saved.
  ControllerShell(ClusterState state, const Restarted& restart, const Store* store);
  ~ControllerShell();

  // Saves the state and ignores all later events. So the streams that close during shutdown do not
  // cause their nodes to be marked as lost.
  void Stop();

  absl::Status Attach(const wire::NodeOffer& offer, std::shared_ptr<AgentConnection> connection);
  // Receive() and Detach() do nothing if a newer connection has replaced `connection`.
  void Receive(const AgentId& agent, const AgentConnection& connection, wire::AgentMessage message);
  void Detach(const AgentId& agent, const AgentConnection& connection);
  void Leave(const AgentId& agent);

  // Submit(), Cancel() and Drain() return once the change is stored, or storing it has failed.
  absl::StatusOr<std::string> Submit(const wire::Submission& submission);
  absl::Status Cancel(const wire::CancelRequest& request);
  absl::Status Drain(const wire::DrainRequest& request);

  // Calls Store::SetFact() on the saver thread, which is the only thread that may use the store.
  // The shell must have a store, and Stop() must not have been called.
  absl::Status SetFact(std::string_view name, std::string_view value);

  absl::StatusOr<v1::ClusterStatus> Describe(const wire::StatusRequest& request);
  absl::StatusOr<wire::JobUpdate> Watch(const wire::WatchRequest& request);
  // Returns `view(state)`. The shell's lock is held during the call, so no event is applied.
  template <class View>
  auto WithState(View view) {
    const absl::MutexLock lock(mutex_);
    return view(std::as_const(state_));
  }

  // These three methods query agents, and wait at most 5 seconds for their answers.
  absl::StatusOr<wire::LogChunk> ReadLog(const wire::LogRequest& request);
  absl::StatusOr<wire::Stacks> ReadStacks(const std::string& id);
  wire::Inspections InspectNodes(const wire::Inspects& inspects);

  void AdvanceClock();

  struct WindDowns {
    // The number of running jobs that would save and stop if they were asked to.
    int possible = 0;
    int under_way = 0;
  };
  WindDowns CountWindDowns();

 private:
  // Both maps are keyed by node name.
  using Questions = std::map<std::string, wire::AgentCommand>;
  using Answers = std::map<std::string, wire::AgentMessage>;

  void Step(const Event& event) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void QueueErrorWrite(Commands::AppendError append) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool IsCurrent(const AgentId& agent, const AgentConnection& connection) const
      ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  // Sends read-only questions straight to agents, bypassing the state machine, and returns the
  // answers that arrive in time. Every command in `questions` must carry the id `question`.
  Answers Ask(int64_t question, Questions questions) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Runs one round of the saver thread: commits all changes since the last round in one transaction
  // (group commit), and then runs their side effects. Returns false once the shell has stopped.
  bool SaveAndAct();
  bool SaverHasWork() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  absl::Status AwaitSaved() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status StorageTrouble() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);

  const Store* const store_;
  absl::Mutex mutex_;
  ClusterState state_ ABSL_GUARDED_BY(mutex_);
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
  std::map<AgentId, std::shared_ptr<AgentConnection>> agents_ ABSL_GUARDED_BY(mutex_);
  absl::BitGen random_ ABSL_GUARDED_BY(mutex_);
  // The id of the last question. Ids are negative, so they cannot collide with the state machine's.
  // They start from the current time, so that a late answer to a previous controller matches none.
  int64_t last_question_ ABSL_GUARDED_BY(mutex_) = -absl::GetCurrentTimeNanos();
  std::map<int64_t, Answers> answers_ ABSL_GUARDED_BY(mutex_);

  // These wait for the next save. Each agent then gets its commands together, so that they can
  // travel as one batch.
  std::map<std::shared_ptr<AgentConnection>, std::vector<wire::AgentCommand>> unsent_
      ABSL_GUARDED_BY(mutex_);
  std::vector<std::function<void()>> effects_ ABSL_GUARDED_BY(mutex_);
  // The number of calls to AwaitSaved(), and the number of those that the saver thread has served.
  int64_t saves_asked_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t saves_done_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status last_save_ ABSL_GUARDED_BY(mutex_);
  absl::Time saving_since_ ABSL_GUARDED_BY(mutex_) = absl::InfiniteFuture();
  bool trouble_logged_ ABSL_GUARDED_BY(mutex_) = false;

  // A run folder may be on storage that hangs. So each error is written by its own detached thread,
  // and the shell waits for that thread only until `deadline`.
  struct ErrorWrite {
    absl::Time deadline;
    absl::Notification done;
    absl::Status outcome;
  };
  std::map<JobNumber, std::shared_ptr<ErrorWrite>> error_writes_ ABSL_GUARDED_BY(mutex_);

  std::jthread saver_;
};

}  // namespace rankherd
