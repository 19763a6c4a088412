#include "training/run/run_folder.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <ranges>

#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "common/json_file.h"
#include "common/status.h"
#include "common/text.h"
#include "common/timestamps.h"
#include "google/protobuf/json/json.h"
#include "rankherd/progress.h"
#include "re2/re2.h"

namespace rankherd {
namespace {

constexpr std::string_view kMarker = "run.json";
constexpr std::string_view kLatestStart = "history/latest-start";
// The size of the file that reserves disk space for recording an error when the disk is full. It is
// enough for one error with all of its evidence.
constexpr int kReserveBytes = 256 << 10;

std::string MarkerText() { return absl::StrCat("{\"format\": ", kRunFolderFormat, "}\n"); }

// Returns the attempt of `job` that has claimed the folder, or -1 if `job` is not the owner.
int LastAttemptIn(const fs::path& path, std::string_view job) {
  const std::optional<RunOwner> owner = OwnerOf(path);
  return owner && owner->job == job ? owner->attempt : -1;
}

absl::Status LostOwnershipError(const fs::path& path) {
  v1::Error error = MakeError(
      v1::Error::STORAGE_FAILED,
      absl::StrCat(OwnerFileIn(path).string(), " is gone, or names another driver"),
      "The run folder has been deleted, moved or taken over, so this job writes no more to it.");
  AddEvidence(error, kLostFolderEvidence, path.string());
  return ToStatus(error);
}

absl::Status InUse(const fs::path& path) {
  return Invalid(path.string(), " is in use by a job that is running");
}

bool IsLocked(const fs::path& path) {
  const absl::StatusOr<File> marker = File::Open(path / kMarker, O_WRONLY);
  return marker.ok() && !marker->TryLock();
}

// Replaces the files of kStepFiles with copies. This fences off a previous driver that is
// still alive: it may have the files open, and its late writes then go to the unlinked originals.
absl::Status ReplaceStepFiles(const fs::path& path, const RunOwner& owner) {
  const fs::path draft = JobFolderIn(path, owner.job) / "lines";
  for (const char* name : kStepFiles) {
    if (!Exists(path / name)) continue;
    RH_TRY(CopyFile(path / name, draft));
    RH_TRY(Rename(draft, path / name));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status StorageFailure(const absl::Status& status) {
  if (status.ok() || ErrorIn(status)) return status;
  return ToStatus(
      MakeError(v1::Error::STORAGE_FAILED, status.message(),
                "Check that the driver's node can write to the run folder, and that it has room."));
}

bool RunFolder::HoldsRun(const fs::path& path) { return Exists(path / kMarker); }

absl::Time RunFolder::LastStartIn(const fs::path& path) {
  const std::string text = ReadFile(path / kLatestStart, 4096).value_or("");
  if (absl::Time started; absl::ParseTime(absl::RFC3339_full, text, &started, nullptr))
    return started;
  if (!HoldsRun(path)) return absl::InfinitePast();
  struct stat info = {};
  if (stat(OwnerFileIn(path).c_str(), &info) != 0) stat(path.c_str(), &info);
  return absl::TimeFromTimespec(info.st_mtim);
}

absl::Status RunFolder::Check(const fs::path& path, bool resume, std::string_view job) {
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "reading " + path.string());
  if (!Exists(path) || LastAttemptIn(path, job) >= 0) return absl::OkStatus();
  if (!Exists(path / ".")) return Invalid(path.string(), " is not a folder; pass another --out");
  if (!Exists(path / kMarker)) {
    // errors.jsonl is not in this list. A job that never started may have left one, and a run only
    // appends to it.
    for (const char* name : {"job.yaml", "metrics.jsonl", "samples.jsonl", "validation.jsonl",
                             "model", "adapter", "critic", "checkpoints"}) {
      if (!Exists(path / name)) continue;
      return Invalid(path.string(), " already holds ", name,
                     ", which a run would overwrite; pass another --out");
    }
    return absl::OkStatus();
  }
  if (IsLocked(path)) return InUse(path);
  if (Exists(path / kEvaluationMarker))
    return Invalid(path.string(), " holds the results of `rankherd eval`; pass another --out");
  if (!resume)
    return Invalid(path.string(), " already holds a run; pass another --out, or --resume");
  RH_ASSIGN(nlohmann::json marker, ReadJsonObject(path / kMarker));
  if (marker["format"] != kRunFolderFormat) {
    return Invalid(path.string(), " has format ", marker["format"].dump(),
                   ", and this version reads ", kRunFolderFormat);
  }
  return absl::OkStatus();
}

absl::StatusOr<RunFolder> RunFolder::Claim(const fs::path& path, bool resume, RunOwner owner,
                                           absl::Time started) {
  RH_TRY(Check(path, resume, owner.job));
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "writing " + path.string());
  RH_TRY(StorageFailure(MakeFolders(path)));
  const int last_attempt = LastAttemptIn(path, owner.job);
  if (last_attempt > owner.attempt) return InUse(path);
  const bool last_may_live = last_attempt >= 0 && IsLocked(path);
  // The job's previous driver may still hold its lock on run.json. Replacing the file leaves that
  // lock on an unlinked file.
  if (last_attempt >= 0) RH_TRY(StorageFailure(ReplaceFile(path / kMarker, MarkerText())));
  absl::StatusOr<File> marker =
      File::Open(path / kMarker, O_WRONLY | O_CREAT | (resume || last_attempt >= 0 ? 0 : O_EXCL));
  if (absl::IsAlreadyExists(marker.status()) || (marker.ok() && !marker->TryLock()))
    return InUse(path);
  RH_TRY(StorageFailure(marker.status()));
  RunFolder folder(path, *std::move(marker), std::move(owner));
  RH_TRY(StorageFailure(folder.Begin(started)));
  if (last_may_live) RH_TRY(StorageFailure(ReplaceStepFiles(path, folder.owner())));
  return folder;
}

absl::Status RunFolder::CheckOwner(const fs::path& path, const RunOwner& owner) {
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "reading " + OwnerFileIn(path).string());
  return OwnerOf(path) == owner ? absl::OkStatus() : LostOwnershipError(path);
}

absl::Status RunFolder::CheckJobOwns(const fs::path& path, std::string_view job) {
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "reading " + OwnerFileIn(path).string());
  return LastAttemptIn(path, job) >= 0 ? absl::OkStatus() : LostOwnershipError(path);
}

absl::StatusOr<v1::Error> RunFolder::LatestError(const fs::path& path) {
  constexpr int64_t kMaxErrorBytes = 64 << 20;
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "reading " + (path / "errors.jsonl").string());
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
  options.ignore_unknown_fields = true;  // A later version of rankherd may have added fields.
  // Unparsable lines are skipped, because a full disk may have cut the last line short.
  for (const std::string_view line : std::views::reverse(lines)) {
    v1::Error error;
    if (google::protobuf::json::JsonStringToMessage(line, &error, options).ok() &&
        !error.summary().empty())
      return error;
  }
  return Invalid(file.path().string(), " has no line that can be read as an error");
}

absl::Status RunFolder::Begin(absl::Time started) const {
  RH_TRY(ReplaceFile(OwnerFileIn(path_), absl::StrCat(owner_.job, " ", owner_.attempt, "\n")));
  RH_TRY(claim_.Write(MarkerText()));
  RH_TRY(MakeFolders((path_ / kLatestStart).parent_path()));
  RH_TRY(ReplaceFile(path_ / kLatestStart, Timestamp(started) + "\n"));
  // This cleanup can fail while a rank of the previous owner still writes its draft checkpoint. The
  // next save tries again.
  checkpoints().RemoveLeftovers().IgnoreError();
  for (const fs::path& entry : FolderEntries(path_)) {
    const bool is_of_a_job =
        RE2::FullMatch(entry.filename().string(), R"(\.job-[[:alnum:]-]+-[0-9a-f]{6})");
    if (is_of_a_job && entry != JobFolderIn(path_, owner_.job)) RemoveTree(entry).IgnoreError();
  }
  if (const fs::path reserve = ReserveFileIn(path_, owner_.job); !Exists(reserve))
    AppendWhole(reserve, std::string(kReserveBytes, ' ')).IgnoreError();
  RH_TRY(AppendWhole(path_ / kMetricsFile, ""));
  return AppendWhole(errors_file(), "");
}

absl::Status RunFolder::SyncLogsIn(const fs::path& path) {
  for (const char* name : kStepFiles) {
    if (!Exists(path / name)) continue;
    RH_ASSIGN(const File file, File::Open(path / name, O_WRONLY));
    RH_TRY(file.Sync());
  }
  return absl::OkStatus();
}

absl::Status RunFolder::CutBackTo(int metrics_step, int samples_step, int validation_step) const {
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "reading " + path_.string());
  RH_TRY(StorageFailure(CutLinesAfter(path_ / kMetricsFile, metrics_step)));
  RH_TRY(StorageFailure(CutLinesAfter(path_ / kValidationFile, validation_step)));
  return StorageFailure(CutLinesAfter(path_ / kSamplesFile, samples_step));
}

void RunFolder::RecordIncident(v1::Error error) const {
  *error.mutable_time() = StampOf(absl::Now());
  Append("errors.jsonl", ToJson(error) + "\n").IgnoreError();
}

absl::Status RunFolder::Append(std::string_view name, std::string_view lines) const {
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "writing " + (path_ / name).string());
  RH_TRY(CheckOwner());
  const absl::StatusOr<File> file = File::Open(path_ / name, O_WRONLY | O_CREAT | O_APPEND);
  // Ownership is checked again after opening. A successor replaces the file when it takes over, so
  // a file that was opened before this check passes cannot be the successor's file.
  RH_TRY(CheckOwner());
  return StorageFailure(file.ok() ? AppendWhole(*file, lines) : file.status());
}

}  // namespace rankherd
