#include "cli/follow.h"

#include <iostream>

#include "cli/render_error.h"
#include "common/actor_names.h"
#include "common/file.h"
#include "common/status.h"
#include "common/text.h"

namespace rankherd {
namespace {

absl::StatusOr<wire::JobUpdate> NextUpdate(const ControllerClient& client,
                                           const FollowOptions& followed, int64_t next_note,
                                           Console& console) {
  absl::StatusOr<wire::JobUpdate> update;
  // If this command started the controller and the controller is down, nobody will restart it, so
  // there is no point in waiting.
  const auto give_up = [&](const absl::Status& absence) {
    return (followed.owns_cluster && absl::IsUnavailable(absence)) ||
           (followed.interrupted != nullptr && *followed.interrupted);
  };
  RH_TRY(RetryWhileUnavailable(
      [&] { return (update = client.Watch(followed.job, next_note)).status(); }, console, give_up));
  return update;
}

// Returns `folder` relative to the current folder if it lies inside it. The result always contains
// a slash, so that `rankherd explain` cannot mistake it for a job's name.
std::string ShortPath(const fs::path& folder) {
  std::error_code ignored;
  const fs::path relative = folder.lexically_relative(fs::current_path(ignored));
  if (relative.empty() || *relative.begin() == "..") return folder.string();
  return relative.has_parent_path() ? relative.string() : "./" + relative.string();
}

void PrintError(const v1::Error& error, bool in_folder, const FollowOptions& followed) {
  // This chooses the argument for the suggested `rankherd explain` command. Until the driver has
  // claimed the run folder, only the controller has the error, so the job's id must be used.
  const std::string explain_with = error.kind() == v1::Error::INVALID_JOB ? ""
                                   : in_folder && !followed.folder.empty()
                                       ? ShortPath(followed.folder)
                                   : followed.owns_cluster ? ""
                                                           : followed.job;
  std::cerr << RenderError(error, explain_with);
}

void PrintKeepAliveNotice(const v1::Error& error, const FollowOptions& followed) {
  std::string culprit;
  if (!error.culprits().empty()) {
    const v1::ActorRef& first = error.culprits(0);
    culprit =
        absl::StrCat(" (", LabelOf(first), " is pid ", first.pid(), " on ", first.node(), ")");
  }
  std::cerr << Printable(absl::StrCat(
      "its processes are kept alive", culprit, "; ",
      followed.owns_cluster ? "Ctrl-C" : "`rankherd cancel " + followed.job + "`", " ends them\n"));
}

}  // namespace

absl::StatusOr<v1::ClusterStatus> AwaitStatus(const ControllerClient& client,
                                              const std::string& job, Console& console) {
  absl::StatusOr<v1::ClusterStatus> status;
  RH_TRY(RetryWhileUnavailable([&] { return (status = client.Status(job)).status(); }, console));
  return status;
}

absl::StatusOr<v1::JobStatus> Follow(const ControllerClient& client, const FollowOptions& followed,
                                     Console& console) {
  wire::JobUpdate update;
  while (!update.settled() && (!update.kept() || followed.owns_cluster)) {
    const wire::JobUpdate before = std::move(update);
    RH_ASSIGN(update, NextUpdate(client, followed, before.next_note(), console));
    const v1::JobStatus& job = update.status();
    if (!job.waiting_for().empty() && job.waiting_for() != before.status().waiting_for()) {
      console.Say("waiting for " + job.waiting_for());
    }
    for (const wire::Note& note : update.notes()) {
      if (!note.has_incident()) {
        console.Show(note);
        continue;
      }
      console.EndLiveLine();
      PrintError(note.incident(), update.has_error_file(), followed);
      console.Say("recovering");
    }
    if (job.has_error()) console.EndLiveLine();
    if (job.has_error() && !before.status().has_error())
      PrintError(job.error(), update.has_error_file(), followed);
    if (update.kept() && !before.kept()) PrintKeepAliveNotice(job.error(), followed);
  }
  console.EndLiveLine();
  return update.status();
}

}  // namespace rankherd
