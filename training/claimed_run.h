// From a driver's argument to a run folder that is its own.
#pragma once

#include <memory>
#include <optional>

#include "rankherd/run.h"
#include "rankherd/wire/actors.pb.h"
#include "training/shipped_files.h"
#include "training/step_log.h"

namespace rankherd {

// A job that may write to its run folder, and has not yet.
struct ReceivedRun {
  // Without its files.
  wire::RunRequest request;
  // Its job, with the paths that this machine is to read.
  v1::JobSpec unpacked;
};

// Also checks that every node sees the model and the run folder, and this one the other inputs.
absl::StatusOr<ReceivedRun> ReceiveRun(Job& job);

struct ClaimedRun {
  static absl::StatusOr<std::unique_ptr<ClaimedRun>> Claim(Job& job, wire::RunRequest request);

  ClaimedRun(Job& job, wire::RunRequest request, RunFolder folder, std::optional<WandbRun> wandb);

  Job& job;
  wire::RunRequest request;
  const nlohmann::json arguments;
  const RunFolder folder;
  StepLog log;
};

// What JobRun and Training have in common.
template <class Interface>
class WithRunInfo : public Interface {
 public:
  explicit WithRunInfo(std::unique_ptr<ClaimedRun> run) : run_(std::move(run)) {}

  const v1::JobSpec& spec() const final { return run_->request.job(); }
  const nlohmann::json& arguments() const final { return run_->arguments; }
  const fs::path& folder() const final { return run_->folder.path(); }
  bool resumes() const final { return run_->request.resume(); }
  fs::path Locate(std::string_view path) const final {
    return LocateFile(run_->request, path, run_->job.scratch_folder());
  }

 protected:
  ClaimedRun& run() const { return *run_; }

 private:
  const std::unique_ptr<ClaimedRun> run_;
};

}  // namespace rankherd
