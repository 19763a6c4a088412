#include "cli/follow.h"

#include <iostream>

#include "cli/render_error.h"
#include "common/actor_names.h"
#include "common/file.h"
#include "common/status.h"
#include "common/text.h"

namespace rankherd {
namespace {

// Counted and not timed, since it may be this process that was suspended. Five minutes in all.
constexpr int kMaxUnansweredWatches = 20;

absl::StatusOr<wire::JobUpdate> NextUpdate(const ControllerClient& client, const Followed& followed,
                                           int64_t next_note, Console& console) {
  for (int unanswered = 1;; ++unanswered) {
    absl::StatusOr<wire::JobUpdate> update = client.Watch(followed.job, next_note);
    if (!absl::IsDeadlineExceeded(update.status()) || unanswered == kMaxUnansweredWatches ||
        (followed.interrupted != nullptr && *followed.interrupted)) {
      return update;
    }
    if (unanswered == 2)
      console.Say("warning: the controller does not answer; still waiting for it");
  }
}

// As one would type it here, with a slash so that it cannot be taken for a job.
std::string ShortPath(const fs::path& folder) {
  std::error_code ignored;
  const fs::path relative = folder.lexically_relative(fs::current_path(ignored));
  if (relative.empty() || *relative.begin() == "..") return folder.string();
  return relative.has_parent_path() ? relative.string() : "./" + relative.string();
}

void PrintError(const v1::Error& error, bool in_folder, const Followed& followed) {
  // Before the driver has claimed the folder, only the controller has the error.
  const std::string explain_with = error.kind() == v1::Error::INVALID_JOB ? ""
                                   : in_folder             ? ShortPath(followed.folder)
                                   : followed.owns_cluster ? ""
                                                           : followed.job;
  std::cerr << RenderError(error, explain_with);
}

void PrintKept(const v1::Error& error, const Followed& followed) {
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

absl::StatusOr<v1::JobStatus> Follow(const ControllerClient& client, const Followed& followed,
                                     Console& console) {
  wire::JobUpdate update;
  while (!update.settled() && (!update.kept() || followed.owns_cluster)) {
    const wire::JobUpdate before = std::move(update);
    RH_ASSIGN(update, NextUpdate(client, followed, before.next_note(), console));
    const v1::JobStatus& job = update.status();
    if (!job.waiting_for().empty() && job.waiting_for() != before.status().waiting_for()) {
      console.Say("waiting for " + job.waiting_for());
    }
    for (const wire::Note& note : update.notes()) console.Show(note);
    if (job.has_error()) console.EndLiveLine();
    if (job.has_error() && !before.status().has_error())
      PrintError(job.error(), update.has_error_file(), followed);
    if (update.kept() && !before.kept()) PrintKept(job.error(), followed);
  }
  console.EndLiveLine();
  return update.status();
}

}  // namespace rankherd
