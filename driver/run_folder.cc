#include "driver/run_folder.h"

#include <fcntl.h>

#include <algorithm>
#include <ranges>

#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/status.h"
#include "google/protobuf/json/json.h"
#include "plan/job_yaml.h"
#include "plan/json_file.h"
#include "rankherd/progress.h"

namespace rankherd {
namespace {

constexpr std::string_view kMarker = "run.json";

absl::Status StorageFailure(const absl::Status& status) {
  if (status.ok()) return status;
  return ToStatus(
      MakeError(v1::Error::STORAGE_FAILED, status.message(),
                "Check that the driver's node can write to the run folder, and that it has room."));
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
    for (const char* name : {"job.yaml", "metrics.jsonl", "samples.jsonl", "model"}) {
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
  RH_TRY(ReplaceFile(path_ / "metrics.jsonl", ""));
  RH_TRY(RemoveTree(path_ / "samples.jsonl"));
  return AppendToFile(errors_file(), "");
}

absl::Status RunFolder::Append(std::string_view name, std::string_view lines) const {
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "writing " + (path_ / name).string());
  return StorageFailure(AppendToFile(path_ / name, lines));
}

}  // namespace rankherd
