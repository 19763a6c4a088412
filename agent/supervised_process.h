// One driver or worker, from its launch until it is reaped.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "agent/log_store.h"
#include "agent/node.h"
#include "agent/save_roster.h"
#include "agent/uplink.h"
#include "agent/vitals_reader.h"
#include "common/os/oom_watch.h"
#include "common/os/socket_link.h"
#include "common/os/subprocess.h"
#include "common/redactor.h"

namespace rankherd {

// Sends the uplink the process's start, its reports, its exit and its reaping, always in that
// order. Thread-safe.
class SupervisedProcess {
 public:
  // A worker listens at `host`. `after_reaping` runs before the uplink hears of that.
  static absl::StatusOr<std::unique_ptr<SupervisedProcess>> Start(
      const Node& node, const std::string& host, const wire::Launch& launch, LogStore& logs,
      Uplink& uplink, SaveRoster& roster, std::function<void()> after_reaping);

  // Kills the process and waits for it.
  ~SupervisedProcess() { Kill(); }

  void Deliver(const wire::Response& response);
  void RenewLease();
  // Asks its job to save and stop.
  void WindDown();
  void Reset(int attempt);
  // Has it abort its communicators and exit. If it cannot, SIGKILL follows.
  void Stop();
  void Kill() { child_->Signal(SIGKILL); }
  bool finished() const { return finished_; }

  // These touch no file system but /proc, and never wait for the process.
  wire::Vitals ReadVitals();
  // With the stack, if one has come since AskForStack().
  wire::ProcessFindings Examine();

  void AskForStack();
  void AwaitStack(absl::Time deadline);

 private:
  struct Parts {
    std::unique_ptr<Subprocess> child;
    SocketLink link;
    std::shared_ptr<const VitalsPage> page;
    // Of the pipe that is its stdout and stderr.
    Descriptor output;
    LogStore::Writer log;
    Redactor redactor;
    fs::path oom_counter;
    fs::path scratch_folder;
    std::function<void()> after_reaping;
    // Null unless its job winds down.
    SaveRoster* roster;
  };

  SupervisedProcess(int64_t id, Parts parts, const wire::Assignment& assignment, Uplink& uplink);

  void Supervise();
  void RelayReports();
  // Waits a moment for output, and copies all that there is to the log.
  void CopyOutput(absl::Duration patience);
  void WriteOutput(bool with_open_line);
  // Whether the process has begun to die. If so, `exit` says how.
  bool CheckForDeath(wire::Exit& exit);
  void KillIfOverdue();
  wire::AgentMessage NewEvent() const;

  const int64_t id_;
  const std::unique_ptr<Subprocess> child_;
  const KernelView kernel_;
  const SocketLink link_;
  const std::shared_ptr<const VitalsPage> page_;
  // Everything that the process says passes through it before it is stored or sent on.
  const Redactor redactor_;
  Uplink& uplink_;
  // A stopped process must not block the agent, so its messages queue here.
  Mailbox<std::string> inbox_;

  // For the supervising thread.
  Descriptor output_;
  LogStore::Writer log_;
  // The end of the output so far, which may be the start of a secret.
  std::string open_line_;
  OomWatch oom_;
  const fs::path scratch_folder_;
  const std::function<void()> after_reaping_;
  SaveRoster* const roster_;

  absl::Mutex mutex_;
  VitalsReader vitals_ ABSL_GUARDED_BY(mutex_);
  std::optional<std::string> stack_ ABSL_GUARDED_BY(mutex_);
  absl::Time kill_at_ ABSL_GUARDED_BY(mutex_) = absl::InfiniteFuture();

  std::atomic<bool> finished_ = false;
  std::jthread thread_;
};

}  // namespace rankherd
