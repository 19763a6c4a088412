// `status`, `logs` and `cancel`.
#include <algorithm>
#include <iostream>
#include <limits>
#include <map>

#include "absl/time/clock.h"
#include "cli/commands.h"
#include "cli/controller_client.h"
#include "cli/render.h"
#include "common/status.h"
#include "common/text.h"

namespace rankherd {
namespace {

constexpr int64_t kSkipNotes = std::numeric_limits<int64_t>::max();

// Prints a process's log as it grows, in whole lines.
class LogTail {
 public:
  LogTail(std::string actor, std::string prefix)
      : actor_(std::move(actor)), prefix_(std::move(prefix)) {}

  absl::Status CatchUp(const ControllerClient& client, const std::string& job) {
    while (true) {
      RH_ASSIGN(const std::string chunk, client.ReadLog(job, actor_, offset_));
      if (chunk.empty()) return absl::OkStatus();
      offset_ += std::ssize(chunk);
      for (const char c : chunk) {
        line_ += c;
        if (c == '\n') EndLine();
      }
      std::cout.flush();
    }
  }

  void EndLine() {
    if (!line_.empty())
      std::cout << prefix_ << Printable(line_) << (line_.ends_with('\n') ? "" : "\n");
    line_.clear();
  }

 private:
  std::string actor_;
  std::string prefix_;
  int64_t offset_ = 0;
  std::string line_;
};

// By node and pid, since colocated actors share a process and its log.
using LogTails = std::map<std::pair<std::string, int>, LogTail>;

void AddNewProcesses(const v1::JobStatus& job, const std::string& wanted, LogTails& tails) {
  for (const v1::ActorStatus& actor : job.actors()) {
    const std::string label = absl::StrCat(actor.role(), "/", actor.rank());
    if (actor.pid() == 0 || !(wanted.empty() || wanted == label || wanted == actor.role()))
      continue;
    tails.try_emplace({actor.node(), actor.pid()}, label,
                      wanted == label ? "" : absl::StrCat("[", label, "] "));
  }
}

bool HasEnded(const v1::JobStatus& job) {
  return job.state() != "PENDING" && job.state() != "RUNNING";
}

}  // namespace

absl::StatusOr<ExitCode> StatusCommand(const std::string& controller, const std::string& job,
                                       bool json) {
  RH_ASSIGN(const ControllerClient client, ControllerClient::For(controller));
  RH_ASSIGN(const v1::ClusterStatus status, client.Status(job));
  std::cout << (json ? ToJson(status) + "\n" : RenderStatus(status, /*detailed=*/!job.empty()));
  return ExitCode::kDone;
}

absl::StatusOr<ExitCode> LogsCommand(const std::string& controller, const std::string& job,
                                     const std::string& actor, bool follow) {
  RH_ASSIGN(const ControllerClient client, ControllerClient::For(controller));
  LogTails tails;
  // A lost node's logs are out of reach, which is no reason to hold back the others.
  absl::Status unread;
  for (std::string id = job;; absl::SleepFor(absl::Milliseconds(200))) {
    RH_ASSIGN(const v1::ClusterStatus status, client.Status(id));
    id = status.jobs(0).id();
    AddNewProcesses(status.jobs(0), actor, tails);
    for (auto& [process, tail] : tails) unread.Update(tail.CatchUp(client, id));
    if (!follow || HasEnded(status.jobs(0))) break;
  }
  for (auto& [process, tail] : tails) tail.EndLine();
  RH_TRY(unread);
  if (tails.empty() && !actor.empty())
    RH_TRY(client.ReadLog(job, actor, 0));  // Says why there is none.
  return ExitCode::kDone;
}

absl::StatusOr<ExitCode> CancelCommand(const std::string& controller, const std::string& job) {
  RH_ASSIGN(const ControllerClient client, ControllerClient::For(controller));
  RH_ASSIGN(const v1::ClusterStatus status, client.Status(job));
  const std::string& id = status.jobs(0).id();
  RH_TRY(client.Cancel(id));
  wire::JobUpdate update;
  for (const absl::Time deadline = absl::Now() + absl::Seconds(30);
       !update.settled() && absl::Now() < deadline;) {
    RH_ASSIGN(update, client.Watch(id, kSkipNotes));
  }
  std::cout << id << (HasEnded(status.jobs(0)) ? " had already ended: " : " is ")
            << update.status().state() << "\n";
  if (!update.settled())
    return absl::DeadlineExceededError("after 30 s, some of its processes have not ended");
  return ExitCode::kDone;
}

}  // namespace rankherd
