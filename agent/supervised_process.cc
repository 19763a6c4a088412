#include "agent/supervised_process.h"

#include <fcntl.h>

#include <algorithm>

#include "common/process.h"
#include "common/status.h"
#include "common/text.h"

namespace rankherd {
namespace {

constexpr int64_t kTailBytes = 4096;

std::string TailOf(const File& log) {
  const int64_t start = std::max<int64_t>(0, log.Size().value_or(0) - kTailBytes);
  const std::string tail = log.ReadAt(start, kTailBytes).value_or("");
  return ValidUtf8(start == 0 ? tail : tail.substr(tail.find('\n') + 1));
}

}  // namespace

absl::StatusOr<std::unique_ptr<SupervisedProcess>> SupervisedProcess::Start(
    const Node& node, const wire::Launch& launch, Uplink& uplink) {
  wire::Assignment assignment = launch.assignment();
  assignment.set_host(node.host);
  assignment.set_token(node.token);
  assignment.set_device(DeviceFor(node, launch));

  const fs::path log_path = LogPath(node, assignment.job(), assignment.gang(), assignment.rank());
  RH_TRY(MakeFolders(log_path.parent_path()));
  RH_ASSIGN(File log, File::Open(log_path, O_RDWR | O_CREAT | O_APPEND));
  RH_ASSIGN(auto ends, SocketLink::Pair());
  // A process that sees its link close kills itself and its descendants. SIGKILL would not reach
  // those; SIGCONT makes sure that even a stopped process gets to see it.
  RH_ASSIGN(auto child, Subprocess::Start({.argv = {(ProgramFolder() / launch.program()).string()},
                                           .env = EnvironmentFor(node, launch),
                                           .output_fd = log.fd(),
                                           .link_fd = ends.second.get(),
                                           .own_session = true,
                                           .orphan_signal = SIGCONT}));
  std::unique_ptr<SupervisedProcess> process(new SupervisedProcess(
      launch.process(), std::move(child), std::move(ends.first), std::move(log), uplink));
  process->inbox_.Push(assignment.SerializeAsString());
  return process;
}

SupervisedProcess::SupervisedProcess(int64_t id, std::unique_ptr<Subprocess> child, SocketLink link,
                                     File log, Uplink& uplink)
    : id_(id),
      child_(std::move(child)),
      link_(std::move(link)),
      log_(std::move(log)),
      uplink_(uplink),
      thread_(&SupervisedProcess::Supervise, this) {}

wire::AgentMessage SupervisedProcess::NewEvent() const {
  wire::AgentMessage message;
  message.mutable_event()->set_process(id_);
  return message;
}

void SupervisedProcess::Supervise() {
  wire::AgentMessage started = NewEvent();
  started.mutable_event()->set_started_pid(child_->pid());
  uplink_.Push(std::move(started));

  ExitStatus status;
  {
    const std::jthread writer([this] {
      inbox_.Drain([this](const std::string& message) { link_.Send(message).IgnoreError(); });
    });
    const std::jthread reader([this] {
      for (auto bytes = link_.Receive(); bytes.ok(); bytes = link_.Receive()) {
        wire::AgentMessage message = NewEvent();
        if (message.mutable_event()->mutable_report()->ParseFromString(*bytes)) {
          uplink_.Push(std::move(message));
        }
      }
    });
    status = child_->Wait();
    inbox_.Close();
    link_.Shutdown();
  }

  wire::AgentMessage exited = NewEvent();
  wire::Exit& exit = *exited.mutable_event()->mutable_exit();
  exit.set_code(status.code);
  exit.set_signal(status.signal);
  exit.set_log_tail(TailOf(log_));
  finished_ = true;
  uplink_.Push(std::move(exited));
}

}  // namespace rankherd
