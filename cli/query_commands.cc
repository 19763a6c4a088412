// `status`, `logs`, `explain`, `stacks` and `cancel`.
#include <algorithm>
#include <iostream>
#include <limits>
#include <map>

#include "absl/time/clock.h"
#include "cli/commands.h"
#include "cli/controller_client.h"
#include "cli/render.h"
#include "cli/render_error.h"
#include "common/status.h"
#include "common/text.h"
#include "driver/run_folder.h"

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
      RH_ASSIGN(const wire::LogChunk chunk, client.ReadLog(job, actor_, offset_));
      if (chunk.offset() > offset_) {
        EndLine();
        std::cout << prefix_ << "[" << Bytes(static_cast<double>(chunk.offset() - offset_))
                  << " were rotated out]\n";
      }
      offset_ = chunk.offset() + std::ssize(chunk.data());
      if (chunk.data().empty()) return absl::OkStatus();
      for (const char c : chunk.data()) {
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

absl::StatusOr<v1::Error> ErrorOfJob(const std::string& controller, const std::string& job) {
  RH_ASSIGN(const ControllerClient client, ControllerClient::For(controller));
  const absl::StatusOr<v1::ClusterStatus> status = client.Status(job);
  if (!status.ok())
    return Prefixed(absl::StrCat("there is no run folder '", job, "', and as for a job"),
                    status.status());
  if (status->jobs(0).has_error()) return status->jobs(0).error();
  return absl::NotFoundError(absl::StrCat("job ", status->jobs(0).id(), " is ",
                                          status->jobs(0).state(), ", and has had no error"));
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

absl::StatusOr<ExitCode> ExplainCommand(const std::string& controller,
                                        const std::string& job_or_folder, bool json) {
  // A job may well have the name of some folder that is here.
  const bool is_folder = job_or_folder.find('/') != std::string::npos ||
                         Exists(fs::path(job_or_folder) / "errors.jsonl");
  RH_ASSIGN(const v1::Error error, is_folder ? RunFolder::LatestError(job_or_folder)
                                             : ErrorOfJob(controller, job_or_folder));
  std::cout << (json ? ToJson(error) + "\n" : ExplainError(error));
  return ExitCode::kDone;
}

absl::StatusOr<ExitCode> StacksCommand(const std::string& controller, const std::string& job) {
  RH_ASSIGN(const ControllerClient client, ControllerClient::For(controller));
  RH_ASSIGN(const wire::Stacks stacks, client.ReadStacks(job));
  std::cout << RenderStacks(stacks);
  return ExitCode::kDone;
}

absl::StatusOr<ExitCode> CancelCommand(const std::string& controller, const std::string& job) {
  RH_ASSIGN(const ControllerClient client, ControllerClient::For(controller));
  RH_ASSIGN(const v1::ClusterStatus status, client.Status(job));
  const std::string& id = status.jobs(0).id();
  RH_ASSIGN(wire::JobUpdate update, client.Watch(id, /*next_note=*/-1));
  const bool was_kept = update.kept();
  RH_TRY(client.Cancel(id));
  for (const absl::Time deadline = absl::Now() + absl::Seconds(30);
       !update.settled() && absl::Now() < deadline;) {
    RH_ASSIGN(update, client.Watch(id, kSkipNotes));
  }
  std::cout << id << (HasEnded(status.jobs(0)) ? " had already ended: " : " is ")
            << update.status().state()
            << (was_kept && update.settled() ? "; its processes are now gone\n" : "\n");
  if (!update.settled())
    return absl::DeadlineExceededError("after 30 s, some of its processes have not ended");
  return ExitCode::kDone;
}

}  // namespace rankherd
