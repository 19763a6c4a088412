#include "common/agent_link.h"

#include <fcntl.h>
#include <unistd.h>

#include <thread>

#include "common/lineage.h"
#include "common/log.h"
#include "common/process.h"
#include "common/status.h"

namespace rankherd {

absl::StatusOr<AgentLink*> AgentLink::Open() {
  if (!GetEnv("RANKHERD_JOB") || fcntl(kLinkFd, F_SETFD, FD_CLOEXEC) != 0) {
    return absl::FailedPreconditionError(
        "an agent starts this program; use `rankherd run` or `rankherd submit`");
  }
  SocketLink socket{Descriptor(kLinkFd)};
  RH_ASSIGN(const std::string first, socket.Receive());
  wire::Assignment assignment;
  if (!assignment.ParseFromString(first)) return absl::DataLossError("unreadable assignment");
  auto* link = new AgentLink(std::move(socket), std::move(assignment));
  std::thread(&AgentLink::ReadResponses, link).detach();
  return link;
}

void AgentLink::Send(const wire::Report& report) {
  const std::string message = report.SerializeAsString();
  const absl::MutexLock lock(send_mutex_);
  link_.Send(message).IgnoreError();  // ReadResponses() acts on a closed link.
}

absl::StatusOr<wire::Response> AgentLink::Ask(wire::Request request) {
  const std::optional<wire::Response>* answer = nullptr;
  {
    const absl::MutexLock lock(mutex_);
    request.set_id(next_id_++);
    answer = &answers_[request.id()];
  }
  wire::Report report;
  *report.mutable_request() = request;
  Send(report);

  const auto answered = [answer] { return answer->has_value(); };
  const absl::MutexLock lock(mutex_, absl::Condition(&answered));
  wire::Response response = answer->value_or(wire::Response());
  answers_.erase(request.id());
  RH_TRY(FromOutcome(response.outcome()));
  return response;
}

void AgentLink::ReportFault(const absl::Status& status) {
  Log("failed: ", status.message());
  wire::Report report;
  *report.mutable_fault() = ToOutcome(status);
  Send(report);
}

void AgentLink::ReadResponses() {
  while (true) {
    const absl::StatusOr<std::string> message = link_.Receive();
    wire::Response response;
    if (!message.ok() || !response.ParseFromString(*message)) break;
    const absl::MutexLock lock(mutex_);
    if (const auto slot = answers_.find(response.id()); slot != answers_.end()) {
      slot->second = std::move(response);
    }
  }
  Log("the agent has gone; stopping");
  if (const auto lineage = GetEnv(kLineageVariable)) KillLineage(getpid(), *lineage);
  _exit(1);
}

}  // namespace rankherd
