// RunFolder is the folder that a run writes to. It also holds the claim (a file lock and an owner
// file) that keeps other jobs and stale drivers from writing there.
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

// The format version that run.json records. Raise it when a file in the folder changes its meaning.
inline constexpr int kRunFolderFormat = 1;

// A folder that has this file belongs to `rankherd eval`, and cannot be resumed.
inline constexpr const char* kEvaluationMarker = ".evaluation";

// Converts a plain failure to a STORAGE_FAILED error. An OK status, or one that already carries a
// v1::Error, is returned unchanged.
absl::Status StorageFailure(const absl::Status& status);

class RunFolder {
 public:
  static bool HoldsRun(const fs::path& path);
  // Returns the time at which the folder's latest job started. A run without that record gets the
  // modification time of its owner file or its folder, and a folder without a run gets
  // InfinitePast.
  static absl::Time LastStartIn(const fs::path& path);

  // Returns INVALID_ARGUMENT if a run may not write to `path`. A job may always return to a folder
  // that it was the last to claim. This function changes no files.
  static absl::Status Check(const fs::path& path, bool resume, std::string_view job = "");
  // Claims the folder for `owner`. The claim lasts as long as the returned object, or until a later
  // attempt of the same job claims the folder. `started` is the job's start time.
  static absl::StatusOr<RunFolder> Claim(const fs::path& path, bool resume, RunOwner owner,
                                         absl::Time started);
  // Returns STORAGE_FAILED unless the folder still belongs to `owner`. Call this fencing check
  // before each write. A driver that was cut off and replaced may still be running, and the user
  // may have deleted the folder and started another run in its place.
  static absl::Status CheckOwner(const fs::path& path, const RunOwner& owner);
  // Returns STORAGE_FAILED unless the folder belongs to some attempt of `job`.
  static absl::Status CheckJobOwns(const fs::path& path, std::string_view job);
  // Returns the last readable error in the folder's errors.jsonl, or NOT_FOUND if that file is
  // empty.
  static absl::StatusOr<v1::Error> LatestError(const fs::path& path);

  static CheckpointStore CheckpointsIn(const fs::path& path) {
    return CheckpointStore(path / "checkpoints");
  }
  // Flushes the folder's metrics, samples and validation responses to disk.
  static absl::Status SyncLogsIn(const fs::path& path);
  static fs::path ErrorsFileIn(const fs::path& path) { return path / "errors.jsonl"; }

  const fs::path& path() const { return path_; }
  const RunOwner& owner() const { return owner_; }
  absl::Status CheckOwner() const { return CheckOwner(path_, owner_); }
  CheckpointStore checkpoints() const { return CheckpointsIn(path_); }
  fs::path errors_file() const { return ErrorsFileIn(path_); }
  fs::path gradients_folder() const { return path_ / "gradients"; }
  fs::path events_folder() const { return path_ / "tensorboard"; }
  fs::path wandb_id_file() const { return path_ / "wandb-id"; }
  fs::path trace_file(int step) const { return path_ / absl::StrCat("trace-", step, ".json"); }
  fs::path model_folder() const { return path_ / "model"; }
  fs::path critic_folder() const { return path_ / "critic"; }
  fs::path adapter_folder() const { return path_ / "adapter"; }

  // Adds the current time to an error that the job survives, and appends the error to errors.jsonl.
  // The record may be lost if the disk is full.
  void RecordIncident(v1::Error error) const;

  // Removes the lines after these steps from metrics.jsonl, samples.jsonl and validation.jsonl. A
  // failure is STORAGE_FAILED.
  absl::Status CutBackTo(int metrics_step, int samples_step, int validation_step) const;
  // These three methods append either all of `lines` or none of them. A failure is STORAGE_FAILED.
  absl::Status AppendValidation(std::string_view lines) const {
    return Append(kValidationFile, lines);
  }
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
