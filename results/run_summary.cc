#include "results/run_summary.h"

#include <sys/stat.h>

#include "absl/strings/ascii.h"
#include "common/text.h"

namespace rankherd {
namespace {

constexpr int64_t kMaxTextFileBytes = 1 << 20;

std::string TextInside(const fs::path& run, std::string_view name) {
  const std::optional<File> file = OpenInside(run, name);
  if (!file) return "";
  return file->ReadAt(0, std::min(file->Size().value_or(0), kMaxTextFileBytes)).value_or("");
}

ResultJson ChangeTimeOf(const fs::path& run, std::string_view name) {
  const std::optional<File> file = OpenInside(run, name);
  struct stat info = {};
  if (!file || fstat(file->fd(), &info) != 0) return nullptr;
  return Timestamp(absl::TimeFromTimespec(info.st_mtim));
}

bool IsRunFolder(const fs::path& folder) {
  return Exists(folder / "run.json") || Exists(folder / "metrics.jsonl");
}

}  // namespace

std::vector<fs::path> RunFoldersIn(const fs::path& folder) {
  if (IsRunFolder(folder)) return {folder};
  std::vector<fs::path> runs = FolderEntries(folder);
  std::error_code unreadable;
  std::erase_if(runs, [&](const fs::path& entry) {
    return fs::is_symlink(entry, unreadable) || !IsRunFolder(entry);
  });
  return runs;
}

ResultJson SummaryOfRun(const fs::path& run, SettingsReader read_settings) {
  const StepFile metrics(run, "metrics.jsonl");
  const StepFile validation(run, "validation.jsonl");
  // The first step has the metrics of every step, and a validated step has all the others.
  ResultJson latest = ResultJson::object();
  for (const std::string& line :
       {metrics.LineFrom(0), metrics.LineFrom(metrics.Find(1)),
        metrics.LineFrom(metrics.Find(validation.LastStep().value_or(0))), metrics.LastLine()}) {
    if (const ResultJson parsed = ParseLine(line); !parsed.is_null()) latest.update(parsed);
  }
  const auto step_or_null = [](std::optional<int> step) {
    return step ? ResultJson(*step) : ResultJson();
  };
  const std::string started(absl::StripAsciiWhitespace(TextInside(run, "history/latest-start")));
  return {{"folder", run.string()},
          {"started", started.empty() ? ChangeTimeOf(run, "run.json") : ResultJson(started)},
          {"changed", ChangeTimeOf(run, "metrics.jsonl")},
          {"metrics_bytes", metrics.size()},
          {"step", step_or_null(metrics.LastStep())},
          {"sampled_step", step_or_null(StepFile(run, "samples.jsonl").LastStep())},
          {"validated_step", step_or_null(validation.LastStep())},
          {"settings", read_settings(TextInside(run, "job.yaml"))},
          {"latest", std::move(latest)}};
}

}  // namespace rankherd
