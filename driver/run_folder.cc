#include "driver/run_folder.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <ranges>

#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "common/status.h"
#include "common/text.h"
#include "google/protobuf/json/json.h"
#include "google/protobuf/util/time_util.h"
#include "plan/job_yaml.h"
#include "plan/json_file.h"
#include "rankherd/progress.h"
#include "re2/re2.h"

namespace rankherd {
namespace {

constexpr std::string_view kMarker = "run.json";
constexpr std::array kLogsOfSteps = {"metrics.jsonl", "samples.jsonl"};

absl::Status StorageFailure(const absl::Status& status) {
  if (status.ok()) return status;
  return ToStatus(
      MakeError(v1::Error::STORAGE_FAILED, status.message(),
                "Check that the driver's node can write to the run folder, and that it has room."));
}

// Also a last line that was cut short.
absl::Status CutLinesAfter(const fs::path& path, int step) {
  static constexpr LazyRE2 kStep = {R"("step": ?(\d+))"};
  RH_ASSIGN(const File file, File::Open(path, O_WRONLY));
  std::ifstream lines(path, std::ios::binary);
  off_t kept = 0;
  for (std::string line; std::getline(lines, line) && !lines.eof(); kept += std::ssize(line) + 1) {
    if (int own = 0; RE2::PartialMatch(line, *kStep, &own) && own > step) break;
    ReportProgress();
  }
  if (!lines.is_open() || lines.bad() || ftruncate(file.fd(), kept) != 0)
    return absl::ErrnoToStatus(errno, "cannot cut back " + path.string());
  return absl::OkStatus();
}

absl::Status InUse(const fs::path& path) {
  return Invalid(path.string(), " is in use by a job that is running");
}

}  // namespace

absl::Status RunFolder::Check(const fs::path& path, bool resume) {
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "reading " + path.string());
  if (!Exists(path)) return absl::OkStatus();
  if (!Exists(path / ".")) return Invalid(path.string(), " is not a folder; pass another --out");
  if (!Exists(path / kMarker)) {
    // A job that never started may have left errors.jsonl, which is only ever added to.
    for (const char* name :
         {"job.yaml", "metrics.jsonl", "samples.jsonl", "model", "checkpoints"}) {
      if (!Exists(path / name)) continue;
      return Invalid(path.string(), " already holds ", name,
                     ", which a run would overwrite; pass another --out");
    }
    return absl::OkStatus();
  }
  if (const auto marker = File::Open(path / kMarker, O_WRONLY); marker.ok() && !marker->TryLock())
    return InUse(path);
  if (!resume)
    return Invalid(path.string(), " already holds a run; pass another --out, or --resume");
  RH_ASSIGN(nlohmann::json marker, ReadJsonObject(path / kMarker));
  if (marker["format"] != kRunFolderFormat) {
    return Invalid(path.string(), " has format ", marker["format"].dump(),
                   ", and this version reads ", kRunFolderFormat);
  }
  return absl::OkStatus();
}

absl::StatusOr<RunFolder> RunFolder::Claim(const fs::path& path, bool resume,
                                           const v1::JobSpec& job) {
  RH_TRY(Check(path, resume));
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "writing " + path.string());
  RH_TRY(StorageFailure(MakeFolders(path)));
  absl::StatusOr<File> marker =
      File::Open(path / kMarker, O_WRONLY | O_CREAT | (resume ? 0 : O_EXCL));
  if (absl::IsAlreadyExists(marker.status()) || (marker.ok() && !marker->TryLock()))
    return InUse(path);
  RH_TRY(StorageFailure(marker.status()));
  RunFolder folder(path, *std::move(marker));
  RH_TRY(StorageFailure(folder.Begin(job)));
  return folder;
}

absl::StatusOr<v1::Error> RunFolder::LatestError(const fs::path& path) {
  constexpr int64_t kMaxErrorBytes = 64 << 20;
  if (!Exists(path / "errors.jsonl"))
    return Invalid(path.string(), " is not a run folder: it has no errors.jsonl");
  RH_ASSIGN(const File file, File::Open(path / "errors.jsonl", O_RDONLY));
  RH_ASSIGN(const int64_t size, file.Size());
  RH_ASSIGN(const std::string tail, file.ReadAt(std::max<int64_t>(0, size - kMaxErrorBytes),
                                                std::min(size, kMaxErrorBytes)));
  const std::vector<std::string_view> lines =
      absl::StrSplit(absl::StripPrefix(tail, "\xEF\xBB\xBF"), '\n', absl::SkipWhitespace());
  if (lines.empty())
    return absl::NotFoundError(absl::StrCat("the run in ", path.string(), " has had no error"));
  google::protobuf::json::ParseOptions options;
  options.ignore_unknown_fields = true;  // Those of a later version.
  // A full disk may have cut the last one short.
  for (const std::string_view line : std::views::reverse(lines)) {
    v1::Error error;
    if (google::protobuf::json::JsonStringToMessage(line, &error, options).ok() &&
        !error.summary().empty())
      return error;
  }
  return Invalid(file.path().string(), " has no line that can be read as an error");
}

absl::Status RunFolder::Begin(const v1::JobSpec& job) const {
  RH_TRY(claim_.Write(absl::StrCat("{\"format\": ", kRunFolderFormat, "}\n")));
  RH_TRY(ReplaceFile(path_ / "job.yaml", ToYaml(job)));
  // A rank of the last owner may still be writing to its draft, and the next save tries again.
  checkpoints().RemoveLeftovers().IgnoreError();
  RH_TRY(AppendToFile(path_ / "metrics.jsonl", ""));
  return AppendToFile(errors_file(), "");
}

absl::Status RunFolder::SyncLogsIn(const fs::path& path) {
  for (const char* name : kLogsOfSteps) {
    if (!Exists(path / name)) continue;
    RH_ASSIGN(const File file, File::Open(path / name, O_WRONLY));
    RH_TRY(file.Sync());
  }
  return absl::OkStatus();
}

absl::Status RunFolder::CutBackTo(int step) const {
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "reading " + path_.string());
  for (const char* name : kLogsOfSteps) {
    if (Exists(path_ / name)) RH_TRY(StorageFailure(CutLinesAfter(path_ / name, step)));
  }
  return absl::OkStatus();
}

void RunFolder::RecordIncident(v1::Error error) const {
  *error.mutable_time() =
      google::protobuf::util::TimeUtil::MillisecondsToTimestamp(absl::ToUnixMillis(absl::Now()));
  Append("errors.jsonl", ToJson(error) + "\n").IgnoreError();
}

absl::Status RunFolder::Append(std::string_view name, std::string_view lines) const {
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "writing " + (path_ / name).string());
  return StorageFailure(AppendToFile(path_ / name, lines));
}

}  // namespace rankherd
