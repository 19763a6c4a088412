// Feeds the state machine one event at a time, with the real clock, stores what has changed, and
// only then carries out its commands.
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

// The shell's handle on one agent's stream. Thread-safe; neither method blocks, and both do nothing
// once the stream has ended.
class AgentConnection {
 public:
  virtual ~AgentConnection() = default;
  virtual void Send(wire::AgentCommand command) = 0;
  virtual void HangUp() = 0;
};

// Thread-safe.
class ControllerShell {
 public:
  // With no `store`, nothing is saved. It must outlive the shell.
  ControllerShell(ClusterState state, const Restarted& restart, const Store* store);
  ~ControllerShell();

  // Saves the state, which then changes no more. So agents that lose their streams are not lost.
  void Stop();

  absl::Status Attach(const wire::NodeOffer& offer, std::shared_ptr<AgentConnection> connection);
  // These two do nothing for a connection that a later one has replaced.
  void Receive(const AgentId& agent, const AgentConnection& connection, wire::AgentMessage message);
  void Detach(const AgentId& agent, const AgentConnection& connection);
  void Leave(const AgentId& agent);

  // These three return once the change is stored.
  absl::StatusOr<std::string> Submit(const wire::Submission& submission);
  absl::Status Cancel(const wire::CancelRequest& request);
  absl::Status Drain(const wire::DrainRequest& request);

  // Store::SetFact(), on the one thread that may use the store. Only with one, and before Stop().
  absl::Status SetFact(std::string_view name, std::string_view value);

  absl::StatusOr<v1::ClusterStatus> Describe(const wire::StatusRequest& request);
  absl::StatusOr<wire::JobUpdate> Watch(const wire::WatchRequest& request);
  // Returns `view(state)`. Nothing else happens meanwhile.
  template <class View>
  auto Look(View view) {
    const absl::MutexLock lock(mutex_);
    return view(std::as_const(state_));
  }

  // These ask agents, and wait for them for at most 5 s.
  absl::StatusOr<wire::LogChunk> ReadLog(const wire::LogRequest& request);
  absl::StatusOr<wire::Stacks> ReadStacks(const std::string& id);
  wire::Inspections InspectNodes(const wire::Inspects& inspects);

  void AdvanceClock();

  struct WindDowns {
    // Jobs that run, and would wind down if they were asked.
    int possible = 0;
    int under_way = 0;
  };
  WindDowns CountWindDowns();

 private:
  // By node.
  using Questions = std::map<std::string, wire::AgentCommand>;
  using Answers = std::map<std::string, wire::AgentMessage>;

  void Step(const Event& event) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void QueueErrorWrite(Commands::AppendError append) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool IsCurrent(const AgentId& agent, const AgentConnection& connection) const
      ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  // Past the state machine, for questions that change nothing. Each bears the id `question`.
  Answers Ask(int64_t question, Questions questions) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // The saver thread's work: one transaction for all steps since the last, and then their effects.
  // False once the shell has stopped.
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
  // Negative, so that none is taken for one of the state machine's; and unlike those of an earlier
  // controller, to which answers may still come.
  int64_t last_question_ ABSL_GUARDED_BY(mutex_) = -absl::GetCurrentTimeNanos();
  std::map<int64_t, Answers> answers_ ABSL_GUARDED_BY(mutex_);

  std::vector<std::function<void()>> effects_ ABSL_GUARDED_BY(mutex_);
  // Counts of the calls to AwaitSaved(), and of those that the saver has served.
  int64_t saves_asked_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t saves_done_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status last_save_ ABSL_GUARDED_BY(mutex_);
  absl::Time saving_since_ ABSL_GUARDED_BY(mutex_) = absl::InfiniteFuture();
  bool trouble_logged_ ABSL_GUARDED_BY(mutex_) = false;

  // A run folder may be on storage that hangs, so each error is written by a thread of its own,
  // which is waited for only a little while.
  struct ErrorWrite {
    absl::Time deadline;
    absl::Notification done;
    absl::Status outcome;
  };
  std::map<JobNumber, std::shared_ptr<ErrorWrite>> error_writes_ ABSL_GUARDED_BY(mutex_);

  std::jthread saver_;
};

}  // namespace rankherd
