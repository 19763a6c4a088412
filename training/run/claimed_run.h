// From a driver's argument to a run folder that is its own.
#pragma once

#include <memory>
#include <optional>

#include "rankherd/run.h"
#include "rankherd/wire/run_request.pb.h"
#include "training/data/pinned_files.h"
#include "training/run/run_history.h"
#include "training/run/step_log.h"

namespace rankherd {

// A job that may write to its run folder, and has so far only pinned its files there.
struct ReceivedRun {
  // Without its files.
  wire::RunRequest request;
  PinnedFiles files;
  // Its job, with the paths that this machine is to read.
  v1::JobSpec resolved;
};

// Also checks that every node sees the run folder, and this one the inputs other than the model.
absl::StatusOr<ReceivedRun> ReceiveRun(Job& job);

// The overrides of a job that was refused at its start do not carry over to a later one.
void ForgetIfRefused(const Job& job, const absl::Status& outcome);

struct ClaimedRun {
  static absl::StatusOr<std::unique_ptr<ClaimedRun>> Claim(Job& job, ReceivedRun received);

  ClaimedRun(Job& job, ReceivedRun received, RunFolder folder, std::optional<WandbRun> wandb);

  // Records that the job's settings apply from that step on.
  absl::Status BeginPeriod(int first_step) {
    return history.Begin(job.id(), request, first_step, files.date());
  }

  Job& job;
  wire::RunRequest request;
  const PinnedFiles files;
  const nlohmann::json arguments;
  const RunFolder folder;
  RunHistory history;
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
    return run_->files.Locate(run_->request, path);
  }

 protected:
  ClaimedRun& run() const { return *run_; }

 private:
  const std::unique_ptr<ClaimedRun> run_;
};

}  // namespace rankherd
