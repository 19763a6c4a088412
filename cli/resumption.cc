#include "cli/resumption.h"

#include <iostream>

#include "absl/strings/str_cat.h"
#include "cli/default_folder.h"
#include "common/status.h"
#include "common/text.h"
#include "re2/re2.h"
#include "training/run/run_folder.h"
#include "training/run/run_history.h"
#include "training/run/start_requests.h"

namespace rankherd {
namespace {

void Say(std::string_view line) { std::cerr << OneLine(line) << "\n"; }

// If `job_file` is a run's own job.yaml or is in its history/ folder, this returns the run folder.
// Otherwise it returns an empty path.
fs::path RunThatHolds(const std::string& job_file) {
  const fs::path file = fs::absolute(job_file).lexically_normal();
  fs::path parent = file.parent_path();
  if (file.filename() == "job.yaml" && RunFolder::HoldsRun(parent)) return parent;
  return parent.filename() == "history" && RunFolder::HoldsRun(parent.parent_path())
             ? parent.parent_path()
             : fs::path();
}

absl::StatusOr<fs::path> ChooseRun(const JobArguments& arguments) {
  if (!arguments.out.empty()) return fs::absolute(arguments.out);
  if (fs::path own = RunThatHolds(arguments.file); !own.empty()) return own;
  RH_ASSIGN(const std::string name, NameOfJob(arguments.file, arguments.overrides));
  const std::optional<fs::path> latest = LatestRunFolder(name);
  if (latest)
    Say(absl::StrCat("resuming ", latest->string(), ", the run of ", name,
                     " that was started last"));
  return latest.value_or(fs::path());
}

// Infers the overrides of a run from an earlier release, which recorded only its job.yaml. A key
// that differs between that record and the job file is taken for an override, unless the job file
// sets the key and has been edited since. Keys that hold paths are left out, because files may
// move.
absl::StatusOr<Overrides> InferOverrides(const JobArguments& arguments, const fs::path& record,
                                         const FlatSettings& before) {
  static constexpr LazyRE2 kPath = {
      R"(name|model|files|driver|interpreter|data\.(train|validation)|workers\b.*|reward(\.\d+(\.(python|builtin))?)?)"};
  RH_ASSIGN(const JobFile now, LoadJobFile(arguments.file, arguments.overrides));
  std::error_code unknown;
  const bool is_edited =
      fs::last_write_time(arguments.file, unknown) > fs::last_write_time(record, unknown);
  const FlatSettings written =
      FlatSettingsIn(ReadFile(arguments.file, kMaxJobFileBytes).value_or(""));
  const FlatSettings after = FlatSettingsIn(now.yaml);
  Overrides inferred;
  for (const SettingChange& change : ChangesBetween(before, after)) {
    if (change.before == "null" || !after.contains(change.key) ||
        RE2::FullMatch(change.key, *kPath) || (is_edited && written.contains(change.key)))
      continue;
    stored::Override& entry = inferred.emplace_back();
    entry.set_key(change.key);
    entry.set_value(change.before);
  }
  return inferred;
}

// Returns `overrides` plus the edits that the user has made to the run's own job.yaml, so that
// those edits are carried over by later resumes.
Overrides WithEdits(Overrides overrides, const std::vector<SettingChange>& changes,
                    const JobArguments& arguments) {
  static constexpr LazyRE2 kInList = {R"(\.\d+\.)"};
  for (const SettingChange& change : changes) {
    // An edit inside a list is skipped, because its index may not fit the list in the original job
    // file.
    if (IsAssigned(change.key, arguments.overrides) || RE2::PartialMatch(change.key, *kInList) ||
        change.after == "null")
      continue;
    std::erase_if(overrides,
                  [&](const stored::Override& entry) { return entry.key() == change.key; });
    stored::Override& entry = overrides.emplace_back();
    entry.set_key(change.key);
    entry.set_value(change.after);
  }
  return overrides;
}

}  // namespace

absl::StatusOr<LoadedJob> LoadResumedJob(const JobArguments& arguments) {
  RH_ASSIGN(const fs::path folder, ChooseRun(arguments));
  const RunHistory history(folder);
  stored::Period period = history.periods().empty() ? stored::Period() : history.periods().back();
  const FlatSettings before = history.SettingsOf(period);
  if (const auto request = folder.empty() ? std::nullopt : LatestStartRequest(folder))
    period = request->period;
  std::error_code different;
  // If the job file is the run's own job.yaml, the earlier overrides are not applied again. That
  // file already includes them, and the user may have edited it since.
  const bool is_own_record = fs::equivalent(RunThatHolds(arguments.file), folder, different);
  Overrides earlier(period.overrides().begin(), period.overrides().end());
  if (period.overrides_unknown() && !is_own_record) {
    RH_ASSIGN(earlier, InferOverrides(arguments, folder / period.settings(), before));
  }
  const Overrides carried = CarriedOver(earlier, arguments.overrides);
  RH_ASSIGN(JobFile job, LoadJobFile(arguments.file, arguments.overrides,
                                     is_own_record ? Overrides() : carried));
  const std::vector<SettingChange> changes = ChangesBetween(before, FlatSettingsIn(job.yaml));
  if (is_own_record) {
    const Overrides kept = WithEdits(carried, changes, arguments);
    job.overrides.insert(job.overrides.begin(), kept.begin(), kept.end());
  } else {
    for (size_t i = 0; i < carried.size(); ++i)
      Say(absl::StrCat("carried over: ", job.overrides[i].key(), "=",
                       Clipped(job.overrides[i].value(), 200)));
  }
  for (const SettingChange& change : changes) Say(change.Describe());
  return LoadedJob{std::move(job), folder.string(), !history.periods().empty()};
}

}  // namespace rankherd
