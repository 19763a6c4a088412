// This file takes a driver from its job's argument to a run folder that the driver alone may write.
#pragma once

#include <memory>
#include <optional>

#include "rankherd/run.h"
#include "rankherd/wire/run_request.pb.h"
#include "training/data/pinned_files.h"
#include "training/run/run_history.h"
#include "training/run/step_log.h"

namespace rankherd {

// A ReceivedRun is a job that has been allowed to use its run folder, but has not claimed the
// folder yet. So far it has only copied its input files there.
struct ReceivedRun {
  // The job's request, without the contents of the files that were sent with it.
  wire::RunRequest request;
  PinnedFiles files;
  // The request's job, with its paths changed to the ones that this machine should read.
  v1::JobSpec resolved;
};

// Parses the job's argument and copies the job's input files into the run folder. Also checks that
// every node can see the run folder, and that this node can see all inputs other than the model.
absl::StatusOr<ReceivedRun> ReceiveRun(Job& job);

// Returns the error to report for a start that ended in `failure`. If the job is at fault, it also
// deletes the job's start request, so that a later --resume does not inherit its overrides.
absl::Status ConcludeFailedStart(const Job& job, absl::Status failure);

struct ClaimedRun {
  static absl::StatusOr<std::unique_ptr<ClaimedRun>> Claim(Job& job, ReceivedRun received);

  ClaimedRun(Job& job, ReceivedRun received, RunFolder folder, std::optional<WandbRun> wandb);

  // Records in the run's history that this job's settings apply from `first_step` on.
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

// WithRunInfo implements the accessors that the interfaces JobRun and Training have in common.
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
