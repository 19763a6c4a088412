// SupervisedProcess manages one driver or worker process, from its launch until it is reaped.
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

// SupervisedProcess sends the controller these events, always in this order: the process's start,
// its reports, its exit, and its reaping. The class is thread-safe.
class SupervisedProcess {
 public:
  // Starts the process that `launch` describes. A worker will listen on `host`. `after_reaping` is
  // called once the process has been reaped, before the controller is told so.
  static absl::StatusOr<std::unique_ptr<SupervisedProcess>> Start(
      const Node& node, const std::string& host, const wire::Launch& launch, LogStore& logs,
      Uplink& uplink, SaveRoster& roster, std::function<void()> after_reaping);

  // Kills the process and waits for it.
  ~SupervisedProcess() { Kill(); }

  void Deliver(const wire::Response& response);
  void RenewLease();
  // Asks the process's job to save a checkpoint and stop.
  void WindDown();
  void OfferMove(const wire::MoveOffer& offer);
  void Reset(int attempt);
  // Asks the process to abort its communicators and exit. The process gets SIGKILL if it cannot
  // respond, or has not exited after a grace period.
  void Stop();
  void Kill() { child_->Signal(SIGKILL); }
  bool finished() const { return finished_; }

  // ReadVitals() and Examine() never wait for the process and touch no file system except /proc, so
  // they work even if the process or its storage hangs.
  wire::Vitals ReadVitals();
  // The findings include the stack trace if one has arrived since the last AskForStack().
  wire::ProcessFindings Examine();

  void AskForStack();
  void AwaitStack(absl::Time deadline);

 private:
  struct Parts {
    std::unique_ptr<Subprocess> child;
    SocketLink link;
    std::shared_ptr<const VitalsPage> page;
    // The read end of the pipe that serves as the process's stdout and stderr.
    Descriptor output;
    LogStore::Writer log;
    Redactor redactor;
    fs::path oom_counter;
    fs::path scratch_folder;
    std::function<void()> after_reaping;
    // The roster to join, or null if the process's job cannot save on request.
    SaveRoster* roster;
  };

  SupervisedProcess(int64_t id, Parts parts, const wire::Assignment& assignment, Uplink& uplink);

  void Supervise(const std::string& agent_address);
  void RelayReports();
  // Waits up to `timeout` for output from the process, and copies what is available to the log.
  void CopyOutput(absl::Duration timeout);
  void WriteOutput(bool with_open_line);
  // Returns whether the process has died or begun to die. If it has, `exit` is set to the cause.
  bool CheckForDeath(wire::Exit& exit);
  void KillIfOverdue();
  wire::AgentMessage NewEvent() const;

  const int64_t id_;
  const std::unique_ptr<Subprocess> child_;
  const KernelView kernel_;
  const SocketLink link_;
  const std::shared_ptr<const VitalsPage> page_;
  // Removes secrets from the process's output and reports before they are stored or forwarded.
  const Redactor redactor_;
  Uplink& uplink_;
  // The messages waiting to be written to the process. They are queued so that a stopped process
  // cannot block the agent.
  Mailbox<std::string> inbox_;

  // Only the supervising thread uses the members in this group.
  Descriptor output_;
  LogStore::Writer log_;
  // The last, unfinished line of output. It is held back because it may end in the first part of a
  // secret, which the redactor would not recognize.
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
