#include "training/run/set_aside.h"

#include <fcntl.h>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/status.h"
#include "rankherd/progress.h"
#include "re2/re2.h"
#include "storage/checkpoint.h"
#include "training/run/step_lines.h"

namespace rankherd {
namespace {

class Aside {
 public:
  explicit Aside(const fs::path& run) : run_(run), folder_(UnusedPath(run / "earlier")) {}

  absl::Status Move(const fs::path& name) {
    if (!Exists(run_ / name)) return absl::OkStatus();
    RH_TRY(Prepare(name));
    return Rename(run_ / name, folder_ / name);
  }

  // Copies the lines after `step` of the file `name`. StepLog::Begin() later removes them from the
  // original file.
  absl::Status CopyLinesAfter(const char* name, int step) {
    RH_ASSIGN(const LinesOfSteps lines, FindLinesAfter(run_ / name, step));
    if (!lines.has_later) return absl::OkStatus();
    RH_TRY(Prepare(name));
    RH_ASSIGN(const File from, File::Open(run_ / name, O_RDONLY));
    RH_ASSIGN(const File to, File::Open(folder_ / name, O_WRONLY | O_CREAT | O_EXCL));
    for (int64_t offset = lines.end;; ReportProgress()) {
      RH_ASSIGN(const std::string part, from.ReadAt(offset, 1 << 20));
      if (part.empty()) return to.Sync();
      RH_TRY(to.Write(part));
      offset += std::ssize(part);
    }
  }

  bool empty() const { return names_.empty(); }
  std::string Describe(std::string_view whose) const {
    if (empty()) return "";
    return absl::StrCat(whose, " are now in ", folder_.string(), ": ", absl::StrJoin(names_, ", "));
  }

 private:
  absl::Status Prepare(const fs::path& name) {
    const std::string first = name.begin()->string();
    if (names_.empty() || names_.back() != first) names_.push_back(first);
    return MakeFolders((folder_ / name).parent_path());
  }

  const fs::path run_;
  const fs::path folder_;
  std::vector<std::string> names_;
};

// Returns the N of a name such as trace-N.json, or -1 if `pattern` does not match.
int64_t NumberIn(const fs::path& path, const char* pattern) {
  int64_t number = -1;
  return RE2::FullMatch(path.filename().string(), pattern, &number) ? number : -1;
}

absl::Status MoveTracesAndGradients(const fs::path& run, const stored::Checkpoint& state,
                                    Aside& aside) {
  for (const fs::path& entry : FolderEntries(run)) {
    if (NumberIn(entry, R"(trace-(\d+)\.json)") > state.step())
      RH_TRY(aside.Move(entry.filename()));
  }
  for (const fs::path& entry : FolderEntries(run / "gradients")) {
    if (NumberIn(entry, R"(update-(\d+))") > state.weight_version() ||
        NumberIn(entry, R"(critic-update-(\d+))") > StateOfRole(state, "critic").weight_version())
      RH_TRY(aside.Move("gradients" / entry.filename()));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::string> SetAsideConflictingFiles(const fs::path& run) {
  Aside aside(run);
  for (const char* name : {"owner", "history", "history.jsonl", "wandb-id"})
    RH_TRY(aside.Move(name));
  RH_TRY(MoveTracesAndGradients(run, {}, aside));
  return aside.Describe("files that the run would overwrite");
}

absl::StatusOr<std::string> SetAsideLaterLines(const fs::path& run, int step) {
  Aside aside(run);
  RH_TRY(aside.CopyLinesAfter(kMetricsFile, step));
  return aside.Describe(absl::StrCat("the results after step ", step));
}

absl::StatusOr<std::string> SetAsideLaterResults(const fs::path& run,
                                                 const stored::Checkpoint& state, bool chosen) {
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "reading " + run.string());
  std::error_code missing;
  // An exported model that is older than the last line of metrics comes from an earlier end of the
  // run, which was then trained further. Such a model is not a result of the last steps.
  const bool model_is_last = fs::last_write_time(run / "model/config.json", missing) >=
                             fs::last_write_time(run / kMetricsFile, missing);
  Aside aside(run);
  // A run that starts anew also repeats its validation before the first step.
  for (const char* name : kStepFiles)
    RH_TRY(aside.CopyLinesAfter(name, state.step() > 0 ? state.step() : -1));
  if (state.step() == 0 || (!aside.empty() && (chosen || model_is_last))) {
    for (const char* name : {"model", "adapter", "critic"}) RH_TRY(aside.Move(name));
  }
  if (state.step() == 0 && !aside.empty()) RH_TRY(aside.Move("tensorboard"));
  RH_TRY(MoveTracesAndGradients(run, state, aside));
  return aside.Describe(state.step() == 0 ? "the earlier results"
                                          : absl::StrCat("the results after step ", state.step()));
}

}  // namespace rankherd
