#include "training/claimed_run.h"

#include "common/status.h"
#include "common/text.h"
#include "plan/data_files.h"
#include "plan/free_form.h"
#include "rankherd/progress.h"
#include "training/inputs.h"

namespace rankherd {
namespace {

absl::Status CheckPathsOnNodes(Job& job, const v1::JobSpec& spec, const fs::path& folder) {
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "looking for the job's files");
  const auto check_all_nodes = [&](std::string_view key, const std::string& path) {
    const absl::Status status = job.CheckVisible(path);
    return status.ok() ? status : Prefixed(key, status);
  };
  if (const absl::Status here = JobInputs::CheckPaths(spec); !here.ok())
    return Invalid(here.message(), " on node ", job.node());
  if (fs::path(spec.model()).is_absolute()) RH_TRY(check_all_nodes("model", spec.model()));
  // Not its parents: where one of those is missing, so is the shared file system.
  std::error_code error;
  fs::create_directory(folder, error);
  if (error && Exists(folder.parent_path()))
    return Invalid("cannot create ", folder.string(), ": ", error.message());
  return check_all_nodes("the run folder", folder.string());
}

// Only a job that has yet to take a step is refused for its tracker.
absl::Status StartWandb(Job& job, const v1::JobSpec& spec, const RunFolder& folder,
                        std::optional<WandbRun>& wandb) {
  absl::Status started = wandb ? wandb->Start(spec, folder) : absl::OkStatus();
  if (started.ok() || job.attempt().number == 0) return started;
  wandb.reset();
  job.Say(absl::StrCat("warning: ", started.message(), "; the job goes on without that tracker"));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<ReceivedRun> ReceiveRun(Job& job) {
  wire::RunRequest request;
  if (!request.ParseFromString(job.argument()) || !request.has_job())
    return Invalid("the job's argument did not come from a job file");
  RH_TRY(RunFolder::Check(request.folder(), request.resume(), job.id()));
  RH_ASSIGN(v1::JobSpec unpacked, UnpackFiles(request, job.scratch_folder()));
  request.clear_files();
  RH_TRY(ExpandDataFiles(unpacked));
  RH_TRY(CheckPathsOnNodes(job, unpacked, request.folder()));
  return ReceivedRun{std::move(request), std::move(unpacked)};
}

absl::StatusOr<std::unique_ptr<ClaimedRun>> ClaimedRun::Claim(Job& job, wire::RunRequest request) {
  const v1::JobSpec& spec = request.job();
  std::optional<WandbRun> wandb;
  if (spec.log().has_wandb()) {
    RH_ASSIGN(wandb, WandbRun::Prepare(spec));
  }
  RH_ASSIGN(RunFolder folder, RunFolder::Claim(request.folder(), request.resume(), spec,
                                               {job.id(), job.attempt().number}));
  job.RecordErrorsIn(folder.errors_file().string());
  RH_TRY(StartWandb(job, spec, folder, wandb));
  return std::make_unique<ClaimedRun>(job, std::move(request), std::move(folder), std::move(wandb));
}

ClaimedRun::ClaimedRun(Job& job, wire::RunRequest request, RunFolder folder,
                       std::optional<WandbRun> wandb)
    : job(job),
      request(std::move(request)),
      arguments(nlohmann::json::parse(FreeFormJson(this->request.job(), "arguments"))),
      folder(std::move(folder)),
      log(job, this->request.job(), this->folder, std::move(wandb)) {}

}  // namespace rankherd
