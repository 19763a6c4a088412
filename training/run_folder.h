// The folder that a run writes to, and the claim that keeps other runs out of it.
#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "common/file.h"
#include "rankherd/v1/error.pb.h"
#include "rankherd/v1/job.pb.h"
#include "storage/checkpoint.h"

namespace rankherd {

// In run.json. Raised when a file of the folder changes its meaning.
inline constexpr int kRunFolderFormat = 1;

class RunFolder {
 public:
  struct Owner {
    std::string job;
    int attempt = 0;
  };

  // INVALID_ARGUMENT if a run may not write there. Changes nothing. A job may always go back to a
  // folder that it was the last to claim.
  static absl::Status Check(const fs::path& path, bool resume, std::string_view job = "");

  // Holds the folder for as long as this object lives, or until a later attempt of the job claims
  // it.
  static absl::StatusOr<RunFolder> Claim(const fs::path& path, bool resume, const v1::JobSpec& job,
                                         Owner owner);

  // Comes before each change, since a driver that was cut off and replaced may still be running.
  static absl::Status CheckOwner(const fs::path& path, const Owner& owner);

  // The last whole line of its errors.jsonl. NOT_FOUND if there is none.
  static absl::StatusOr<v1::Error> LatestError(const fs::path& path);

  static CheckpointShelf CheckpointsIn(const fs::path& path) {
    return CheckpointShelf(path / "checkpoints");
  }
  // Puts its metrics and samples on the disk.
  static absl::Status SyncLogsIn(const fs::path& path);
  static fs::path ErrorsFileIn(const fs::path& path) { return path / "errors.jsonl"; }

  const fs::path& path() const { return path_; }
  const Owner& owner() const { return owner_; }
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
  // Moves the model, metrics and samples to a new folder inside this one, and returns that.
  absl::StatusOr<fs::path> SetAsideResults() const;
  // Drops the metrics and samples of later steps.
  absl::Status CutBackTo(int metrics_step, int samples_step) const;
  // All of the lines, or none.
  absl::Status AppendMetrics(std::string_view lines) const {
    return Append("metrics.jsonl", lines);
  }
  absl::Status AppendSamples(std::string_view lines) const {
    return Append("samples.jsonl", lines);
  }

 private:
  RunFolder(fs::path path, File claim, Owner owner)
      : path_(std::move(path)), claim_(std::move(claim)), owner_(std::move(owner)) {}

  absl::Status Begin(const v1::JobSpec& job) const;
  absl::Status Append(std::string_view name, std::string_view lines) const;

  fs::path path_;
  File claim_;
  Owner owner_;
};

}  // namespace rankherd
