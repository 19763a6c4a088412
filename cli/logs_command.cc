// This file implements `rankherd logs`, which prints the output of a job's processes.
#include <iostream>
#include <map>

#include "absl/time/clock.h"
#include "cli/commands.h"
#include "cli/controller_client.h"
#include "cli/follow.h"
#include "common/actor_names.h"
#include "common/status.h"
#include "common/text.h"

namespace rankherd {
namespace {

// The search for a log's last lines begins this many bytes before its end.
constexpr int64_t kFirstReach = 16 << 10;

// A LogTail prints one process's log as it grows, in whole lines.
class LogTail {
 public:
  LogTail(std::string actor, std::string prefix)
      : actor_(std::move(actor)), prefix_(std::move(prefix)) {}

  // Makes CatchUp() begin with the last `lines` lines.
  absl::Status SkipToLast(int lines, const ControllerClient& client, const std::string& job) {
    for (int64_t reach = kFirstReach;; reach *= 4) {
      RH_ASSIGN(wire::LogChunk chunk, client.ReadLog(job, actor_, -reach));
      const int64_t start = chunk.offset();
      std::string text;
      while (!chunk.data().empty()) {
        text += chunk.data();
        RH_ASSIGN(chunk, client.ReadLog(job, actor_, start + std::ssize(text)));
      }
      int64_t first = std::ssize(text);
      for (int found = 0; found < lines && first > 0;) {
        --first;
        found += first == 0 || text[first - 1] == '\n' ? 1 : 0;
      }
      offset_ = start + first;
      if (first > 0 || std::ssize(text) < reach) return absl::OkStatus();
    }
  }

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

// The logs are keyed by node and pid, because colocated actors share one process and one log.
using LogTails = std::map<std::pair<std::string, int>, LogTail>;

void AddNewProcesses(const v1::JobStatus& job, const std::string& wanted, LogTails& tails) {
  for (const v1::ActorStatus& actor : job.actors()) {
    const std::string label = LabelOf(actor);
    if (actor.pid() == 0 || !(wanted.empty() || wanted == label || wanted == actor.role()))
      continue;
    tails.try_emplace({actor.node(), actor.pid()}, label,
                      wanted == label ? "" : absl::StrCat("[", label, "] "));
  }
}

}  // namespace

absl::StatusOr<ExitCode> LogsCommand(const Endpoint& endpoint, const std::string& job,
                                     const std::string& actor, bool follow,
                                     std::optional<int> last_lines) {
  RH_ASSIGN(const ControllerClient client, ControllerClient::For(endpoint));
  RH_ASSIGN(v1::ClusterStatus status, client.Status(job));
  const std::string id = status.jobs(0).id();
  Console console(stderr);
  LogTails tails;
  // A read error is held until the end, so that the unreachable logs of a lost node do not keep the
  // other logs from being printed.
  absl::Status unread;
  AddNewProcesses(status.jobs(0), actor, tails);
  // CatchUp() reports a log that cannot be read.
  for (auto& [process, tail] : tails) {
    if (last_lines) tail.SkipToLast(*last_lines, client, id).IgnoreError();
  }
  while (true) {
    AddNewProcesses(status.jobs(0), actor, tails);
    unread = absl::OkStatus();
    for (auto& [process, tail] : tails) unread.Update(tail.CatchUp(client, id));
    if (!follow || status.jobs(0).has_ended()) break;
    absl::SleepFor(absl::Milliseconds(200));
    RH_ASSIGN(status, AwaitStatus(client, id, console));
  }
  for (auto& [process, tail] : tails) tail.EndLine();
  RH_TRY(unread);
  if (tails.empty() && !actor.empty())
    // No process matched `actor`, so this call is made to get the controller's error that says why.
    RH_TRY(client.ReadLog(job, actor, 0));
  return ExitCode::kDone;
}

}  // namespace rankherd
