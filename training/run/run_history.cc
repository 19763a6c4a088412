#include "training/run/run_history.h"

#include <algorithm>
#include <ranges>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/status.h"
#include "common/text.h"
#include "google/protobuf/json/json.h"
#include "job/job_yaml.h"
#include "job/settings.h"
#include "rankherd/progress.h"
#include "training/run/run_folder.h"
#include "training/run/start_requests.h"

namespace rankherd {
namespace {

constexpr const char* kLines = "history.jsonl";
constexpr const char* kCurrent = "job.yaml";
// The size limit for stored settings is generous, because defaults and expanded globs can make them
// larger than the job file that they came from.
constexpr int64_t kMaxYamlBytes = 64 << 20;

}  // namespace

FlatSettings FlatSettingsIn(const std::string& yaml) {
  const absl::StatusOr<Setting> root = ParseSettings(yaml, "", {});
  return root.ok() && root->kind == Setting::Kind::kMap ? Flatten(*root) : FlatSettings();
}

std::string SettingChange::Describe() const {
  return absl::StrCat(key, " changes from ", Clipped(before, 200), " to ", Clipped(after, 200));
}

std::vector<SettingChange> ChangesBetween(const FlatSettings& before, const FlatSettings& after) {
  if (before.empty() || after.empty()) return {};
  FlatSettings keys = before;
  keys.insert(after.begin(), after.end());
  const auto value_in = [](const FlatSettings& settings, const std::string& key) {
    return settings.contains(key) ? settings.at(key) : "null";
  };
  std::vector<SettingChange> changes;
  for (const std::string& key : std::views::keys(keys)) {
    SettingChange change = {key, value_in(before, key), value_in(after, key)};
    // A change to a secret is never reported, because an earlier release may have stored the
    // secret's value, and the report would print it.
    const bool is_secret =
        change.after.starts_with("\"${env:") ||
        (key.starts_with("env.") && change.after == "null" && after.contains(key));
    if (change.before != change.after && !is_secret) changes.push_back(std::move(change));
  }
  return changes;
}

RunHistory::RunHistory(fs::path run) : run_(std::move(run)) {
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "reading " + (run_ / kLines).string());
  if (run_.empty() || !RunFolder::HoldsRun(run_)) return;
  const std::string text = ReadFile(run_ / kLines, 1 << 30).value_or("");
  google::protobuf::json::ParseOptions options;
  options.ignore_unknown_fields = true;
  for (const std::string_view line :
       absl::StrSplit(absl::StripPrefix(text, "\xEF\xBB\xBF"), '\n')) {
    stored::Period period;
    if (google::protobuf::json::JsonStringToMessage(line, &period, options).ok() &&
        period.first_step() > 0)
      periods_.push_back(std::move(period));
  }
  if (!periods_.empty() || !Exists(run_ / kCurrent)) return;
  stored::Period& only = periods_.emplace_back();
  only.set_first_step(1);
  only.set_settings(kCurrent);
  only.set_overrides_unknown(true);
}

FlatSettings RunHistory::SettingsOf(const stored::Period& period) const {
  if (period.settings().empty()) return {};
  const DeclaredWait wait(DeclaredWait::Limit::kIo,
                          "reading " + (run_ / period.settings()).string());
  return FlatSettingsIn(ReadFile(run_ / period.settings(), kMaxYamlBytes).value_or(""));
}

std::vector<int> RunHistory::KeepEveryValues() const {
  std::vector<int> values;
  for (const stored::Period& period : periods_) {
    if (int value = 0;
        absl::SimpleAtoi(SettingsOf(period)["checkpoint.keep_every"], &value) && value > 0)
      values.push_back(value);
  }
  return values;
}

absl::Status RunHistory::Append(stored::Period period, const std::string& yaml) {
  period.set_settings(absl::StrCat("history/from-step-", period.first_step(),
                                   period.job().empty() ? "" : "-", period.job(), ".yaml"));
  RH_TRY(MakeFolders(run_ / "history"));
  RH_TRY(ReplaceFile(run_ / period.settings(), yaml));
  RH_TRY(AppendWhole(run_ / kLines, ToJson(period) + "\n"));
  periods_.push_back(std::move(period));
  return absl::OkStatus();
}

absl::Status RunHistory::Begin(const std::string& job, const wire::RunRequest& request,
                               int first_step, const std::string& date) {
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "writing " + (run_ / kLines).string());
  // job_yaml is empty for a job that was queued in version 1 of the controller's database.
  pending_yaml_ = request.job_yaml().empty() ? ToYaml(request.job()) : request.job_yaml();
  const std::string yaml = *pending_yaml_;
  if (!periods_.empty() && periods_.back().settings() == kCurrent) {
    RH_ASSIGN(const std::string earlier, ReadFile(run_ / kCurrent, kMaxYamlBytes));
    RH_TRY(StorageFailure(Append(std::exchange(periods_, {}).back(), earlier)));
  }
  if (periods_.empty() || periods_.back().job() != job ||
      periods_.back().first_step() > first_step) {
    stored::Period period;
    period.set_first_step(first_step);
    period.set_job(job);
    *period.mutable_overrides() = request.overrides();
    period.set_date(date);
    RH_TRY(StorageFailure(Append(std::move(period), yaml)));
    ForgetAllStartRequests(run_);
  }
  return Exists(run_ / kCurrent) ? absl::OkStatus() : MakeCurrent();
}

absl::Status RunHistory::MakeCurrent() {
  if (!pending_yaml_) return absl::OkStatus();
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "writing " + (run_ / kCurrent).string());
  const absl::StatusOr<std::string> current = ReadFile(run_ / kCurrent, kMaxYamlBytes);
  const auto has_that_text = [&](const stored::Period& period) {
    return ReadFile(run_ / period.settings(), kMaxYamlBytes) == current;
  };
  if (current.ok() && std::ranges::none_of(periods_, has_that_text))
    RH_TRY(StorageFailure(Rename(run_ / kCurrent, UnusedPath(run_ / "history/job.yaml.edited"))));
  RH_TRY(StorageFailure(ReplaceFile(run_ / kCurrent, *pending_yaml_)));
  pending_yaml_.reset();
  return absl::OkStatus();
}

}  // namespace rankherd
