// This file implements the commands `status`, `explain`, `stacks`, `cancel`, `drain` and
// `dashboard`.
#include <algorithm>
#include <iostream>
#include <limits>

#include "absl/time/clock.h"
#include "cli/commands.h"
#include "cli/controller_client.h"
#include "cli/follow.h"
#include "cli/render.h"
#include "cli/render_error.h"
#include "common/status.h"
#include "common/text.h"
#include "training/run/run_folder.h"

namespace rankherd {
namespace {

constexpr int64_t kSkipNotes = std::numeric_limits<int64_t>::max();

absl::StatusOr<v1::Error> ErrorOfJob(const Endpoint& endpoint, const std::string& job) {
  RH_ASSIGN(const ControllerClient client, ControllerClient::For(endpoint));
  const absl::StatusOr<v1::ClusterStatus> status = client.Status(job);
  if (!status.ok())
    return Prefixed(absl::StrCat("there is no run folder '", job, "', and as for a job"),
                    status.status());
  if (status->jobs(0).has_error()) return status->jobs(0).error();
  if (!status->jobs(0).incidents().empty()) return *status->jobs(0).incidents().rbegin();
  return absl::NotFoundError(absl::StrCat("job ", status->jobs(0).id(), " is ",
                                          status->jobs(0).state(), ", and has had no error"));
}

}  // namespace

absl::StatusOr<ExitCode> StatusCommand(const Endpoint& endpoint, const std::string& job, bool json,
                                       bool watch) {
  RH_ASSIGN(const ControllerClient client, ControllerClient::For(endpoint));
  RH_ASSIGN(v1::ClusterStatus status, client.Status(job));
  const std::string id = job.empty() ? "" : status.jobs(0).id();
  Console out(stdout);
  Console errors(stderr);
  for (std::string shown;; absl::SleepFor(absl::Seconds(1))) {
    if (!shown.empty()) {
      RH_ASSIGN(status, AwaitStatus(client, id, errors));
    }
    const bool is_last = !watch || (!id.empty() && status.jobs(0).has_ended());
    std::string text =
        json ? ToJson(status) + "\n" : RenderStatus(status, /*detailed=*/!id.empty());
    if (watch && !json) {
      if (text != shown) out.ShowPage(text, /*whole=*/is_last);
    } else if (text != shown) {
      std::cout << text << std::flush;
    }
    if (is_last) return ExitCode::kDone;
    shown = std::move(text);
  }
}

absl::StatusOr<ExitCode> ExplainCommand(const Endpoint& endpoint, const std::string& job_or_folder,
                                        bool json) {
  // A job may have the same name as an unrelated local folder, so a name without a slash counts as
  // a folder only if it holds errors.jsonl.
  const bool is_folder = job_or_folder.find('/') != std::string::npos ||
                         Exists(fs::path(job_or_folder) / "errors.jsonl");
  RH_ASSIGN(const v1::Error error, is_folder ? RunFolder::LatestError(job_or_folder)
                                             : ErrorOfJob(endpoint, job_or_folder));
  std::cout << (json ? ToJson(error) + "\n" : ExplainError(error));
  return ExitCode::kDone;
}

absl::StatusOr<ExitCode> StacksCommand(const Endpoint& endpoint, const std::string& job) {
  RH_ASSIGN(const ControllerClient client, ControllerClient::For(endpoint));
  RH_ASSIGN(const wire::Stacks stacks, client.ReadStacks(job));
  std::cout << RenderStacks(stacks);
  return ExitCode::kDone;
}

absl::StatusOr<ExitCode> CancelCommand(const Endpoint& endpoint, const std::string& job,
                                       bool save) {
  RH_ASSIGN(const ControllerClient client, ControllerClient::For(endpoint));
  RH_ASSIGN(wire::JobUpdate update, client.Watch(job, /*next_note=*/-1));
  const std::string id = update.status().id();
  const bool had_ended = update.status().has_ended();
  const bool was_kept = update.kept();
  RH_TRY(client.Cancel(id, save));
  RH_ASSIGN(update, client.Watch(id, /*next_note=*/-1));
  // There is no deadline while the job is saving. If a job has ended and `waiting_for` is still
  // set, its last step is being saved.
  while ((save && !update.status().has_ended()) || !update.status().waiting_for().empty()) {
    RH_ASSIGN(update, client.Watch(id, kSkipNotes));
  }
  for (const absl::Time deadline = absl::Now() + absl::Seconds(30);
       !update.settled() && absl::Now() < deadline;) {
    RH_ASSIGN(update, client.Watch(id, kSkipNotes));
  }
  std::cout << id << (had_ended ? " had already ended: " : " is ") << update.status().state()
            << (update.status().resumable() ? ", and can be resumed" : "")
            << (was_kept && update.settled() ? "; its processes are now gone\n" : "\n");
  if (!update.settled())
    return absl::DeadlineExceededError("after 30 s, some of its processes have not ended");
  // If a job was asked to save but is not resumable, it has lost steps, and the command fails.
  const bool is_unsaved = update.winding_down() && update.status().state() == "CANCELLED" &&
                          !update.status().resumable();
  return save && (update.status().has_error() || is_unsaved) ? ExitCode::kFailed : ExitCode::kDone;
}

absl::StatusOr<ExitCode> DrainCommand(const Endpoint& endpoint, const std::string& node, bool undo,
                                      bool move, bool wait) {
  RH_ASSIGN(const ControllerClient client, ControllerClient::For(endpoint));
  wire::DrainRequest request;
  request.set_node(node);
  request.set_undo(undo);
  request.set_move(move);
  RH_TRY(client.Drain(request));
  const char* meaning = move
                            ? ": it gets no new job, and those on it leave after a step if they can"
                            : ": it gets no new job, and those on it go on";
  Console errors(stderr);
  for (std::string said;; absl::SleepFor(absl::Milliseconds(500))) {
    absl::StatusOr<v1::ClusterStatus> status;
    RH_TRY(RetryWhileUnavailable([&] { return (status = client.BriefStatus()).status(); }, errors));
    const auto found = std::ranges::find(status->nodes(), node, &v1::NodeStatus::name);
    const std::string state = found == status->nodes().end() ? "LOST" : found->state();
    if (std::exchange(said, state) != state) {
      std::cout << node << " is " << state << (state == "DRAINING" ? meaning : "") << "\n"
                << std::flush;
    }
    if (!wait || state != "DRAINING") return ExitCode::kDone;
  }
}

absl::StatusOr<ExitCode> DashboardCommand(const Endpoint& endpoint, const std::string& job) {
  RH_ASSIGN(const ControllerClient client, ControllerClient::For(endpoint));
  std::string id;
  if (!job.empty()) {
    RH_ASSIGN(const v1::ClusterStatus status, client.BriefStatus(job));
    id = status.jobs(0).id();
  }
  RH_ASSIGN(const std::string link, client.DashboardLink(id));
  std::cout << link << "\n";
  return ExitCode::kDone;
}

}  // namespace rankherd
