// The folder that a run writes to, and the claim that keeps other runs out of it.
#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "common/file.h"
#include "common/run_files.h"
#include "rankherd/v1/error.pb.h"
#include "storage/checkpoint.h"
#include "training/run/step_lines.h"

namespace rankherd {

// In run.json. Raised when a file of the folder changes its meaning.
inline constexpr int kRunFolderFormat = 1;

// Returns a failure as STORAGE_FAILED.
absl::Status StorageFailure(const absl::Status& status);

class RunFolder {
 public:
  static bool HoldsRun(const fs::path& path);
  // Returns when the folder's latest job started, or for one that has had none, when it was made.
  static absl::Time LastStartIn(const fs::path& path);

  // INVALID_ARGUMENT if a run may not write there. Changes nothing. A job may always go back to a
  // folder that it was the last to claim.
  static absl::Status Check(const fs::path& path, bool resume, std::string_view job = "");
  // Holds the folder for as long as this object lives, or until a later attempt of the job claims
  // it. `started` is when the job did.
  static absl::StatusOr<RunFolder> Claim(const fs::path& path, bool resume, RunOwner owner,
                                         absl::Time started);
  // Comes before each change, since a driver that was cut off and replaced may still be running,
  // and since the user may have deleted the folder and started another run in it.
  static absl::Status CheckOwner(const fs::path& path, const RunOwner& owner);
  // Does the same for any attempt of the job.
  static absl::Status CheckJobOwns(const fs::path& path, std::string_view job);
  // The last whole line of its errors.jsonl. NOT_FOUND if there is none.
  static absl::StatusOr<v1::Error> LatestError(const fs::path& path);

  static CheckpointShelf CheckpointsIn(const fs::path& path) {
    return CheckpointShelf(path / "checkpoints");
  }
  // Puts its metrics and samples on the disk.
  static absl::Status SyncLogsIn(const fs::path& path);
  static fs::path ErrorsFileIn(const fs::path& path) { return path / "errors.jsonl"; }

  const fs::path& path() const { return path_; }
  const RunOwner& owner() const { return owner_; }
  absl::Status CheckOwner() const { return CheckOwner(path_, owner_); }
  CheckpointShelf checkpoints() const { return CheckpointsIn(path_); }
  fs::path errors_file() const { return ErrorsFileIn(path_); }
  fs::path gradients_folder() const { return path_ / "gradients"; }
  fs::path events_folder() const { return path_ / "tensorboard"; }
  fs::path wandb_id_file() const { return path_ / "wandb-id"; }
  fs::path trace_file(int step) const { return path_ / absl::StrCat("trace-", step, ".json"); }
  fs::path model_folder() const { return path_ / "model"; }

  // For an error that the job outlives. It is given its time, and may be lost on a full disk.
  void RecordIncident(v1::Error error) const;

  // Failures are STORAGE_FAILED.
  // Drops the metrics and samples of later steps.
  absl::Status CutBackTo(int metrics_step, int samples_step) const;
  // All of the lines, or none.
  absl::Status AppendMetrics(std::string_view lines) const { return Append(kMetricsFile, lines); }
  absl::Status AppendSamples(std::string_view lines) const { return Append(kSamplesFile, lines); }

 private:
  RunFolder(fs::path path, File claim, RunOwner owner)
      : path_(std::move(path)), claim_(std::move(claim)), owner_(std::move(owner)) {}

  absl::Status Begin(absl::Time started) const;
  absl::Status Append(std::string_view name, std::string_view lines) const;

  fs::path path_;
  File claim_;
  RunOwner owner_;
};

}  // namespace rankherd
