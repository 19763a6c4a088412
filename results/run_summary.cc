#include "results/run_summary.h"

#include <sys/stat.h>

#include "absl/strings/ascii.h"
#include "common/redactor.h"
#include "common/text.h"
#include "job/settings.h"

namespace rankherd {
namespace {

constexpr size_t kMaxShownSettingBytes = 300;

std::string TextInside(const fs::path& run, std::string_view name) {
  const std::optional<File> file = OpenInside(run, name);
  if (!file) return "";
  return file->ReadAt(0, std::min(file->Size().value_or(0), kMaxJobFileBytes)).value_or("");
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

std::map<std::string, std::string> SettingsToShow(const std::string& yaml) {
  std::map<std::string, std::string> shown;
  const absl::StatusOr<Setting> root = ParseSettings(yaml, "", {});
  if (!root.ok() || root->kind != Setting::Kind::kMap) return shown;
  for (const auto& [key, flow] : Flatten(*root)) {
    const Setting* setting = root->At(key);
    const bool is_scalar = setting != nullptr && setting->kind == Setting::Kind::kScalar;
    const std::string& value = is_scalar ? setting->scalar : flow;
    // An earlier release may have stored a secret in a run's job.yaml.
    const std::string name = key.substr(key.rfind('.') + 1);
    if (!(key.starts_with("env.") ? IsSecretVariable(name, value) : IsSecretArgument(name, value)))
      shown[key] = Clipped(value, kMaxShownSettingBytes);
  }
  return shown;
}

ResultJson SummaryOfRun(const fs::path& run) {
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
          {"settings", SettingsToShow(TextInside(run, "job.yaml"))},
          {"latest", std::move(latest)}};
}

}  // namespace rankherd
