// One driver or worker, from its launch until it is reaped.
#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "agent/node.h"
#include "common/file.h"
#include "common/mailbox.h"
#include "common/socket_link.h"
#include "common/subprocess.h"

namespace rankherd {

using Uplink = Mailbox<wire::AgentMessage>;

// Pushes the process's start, then its reports, then its exit to the uplink, always in that order.
class SupervisedProcess {
 public:
  static absl::StatusOr<std::unique_ptr<SupervisedProcess>> Start(const Node& node,
                                                                  const wire::Launch& launch,
                                                                  Uplink& uplink);

  // Kills the process and waits for it.
  ~SupervisedProcess() { Kill(); }

  void Deliver(const wire::Response& response) { inbox_.Push(response.SerializeAsString()); }
  void Kill() { child_->Signal(SIGKILL); }
  bool finished() const { return finished_; }

 private:
  SupervisedProcess(int64_t id, std::unique_ptr<Subprocess> child, SocketLink link, File log,
                    Uplink& uplink);

  void Supervise();
  wire::AgentMessage NewEvent() const;

  const int64_t id_;
  const std::unique_ptr<Subprocess> child_;
  const SocketLink link_;
  const File log_;
  Uplink& uplink_;
  // A stopped process must not block the agent, so its messages queue here.
  Mailbox<std::string> inbox_;
  std::atomic<bool> finished_ = false;
  std::jthread thread_;
};

}  // namespace rankherd
