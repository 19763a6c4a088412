#include "driver/run_folder.h"

#include <fcntl.h>

#include "common/status.h"
#include "plan/job_yaml.h"
#include "plan/json_file.h"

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
  if (!Exists(path)) return absl::OkStatus();
  if (!Exists(path / ".")) return Invalid(path.string(), " is not a folder; pass another --out");
  if (!Exists(path / kMarker)) {
    for (const char* name :
         {"job.yaml", "metrics.jsonl", "samples.jsonl", "errors.jsonl", "model"}) {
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

absl::Status RunFolder::Begin(const v1::JobSpec& job) const {
  RH_TRY(claim_.Write(absl::StrCat("{\"format\": ", kRunFolderFormat, "}\n")));
  RH_TRY(ReplaceFile(path_ / "job.yaml", ToYaml(job)));
  RH_TRY(ReplaceFile(path_ / "metrics.jsonl", ""));
  RH_TRY(RemoveTree(path_ / "samples.jsonl"));
  return AppendToFile(errors_file(), "");
}

absl::Status RunFolder::Append(std::string_view name, std::string_view lines) const {
  return StorageFailure(AppendToFile(path_ / name, lines));
}

}  // namespace rankherd
