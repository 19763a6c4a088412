#include "training/run/claimed_run.h"

#include "common/status.h"
#include "common/variables.h"
#include "job/gangs.h"
#include "job/job_overrides.h"
#include "job/schema/free_form.h"
#include "rankherd/progress.h"
#include "storage/checksum.h"
#include "training/data/inputs.h"
#include "training/run/set_aside.h"
#include "training/run/start_requests.h"

namespace rankherd {
namespace {

absl::Status PrepareFolder(Job& job, const wire::RunRequest& request) {
  const fs::path folder = request.folder();
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "looking for " + folder.string());
  // A restarted job that has already begun training must still own its run folder. It may not start
  // again in a folder that was deleted or taken over.
  if (job.attempt().faulted_step > 0 && HasModel(request.job()))
    RH_TRY(RunFolder::CheckJobOwns(folder, job.id()));
  RH_TRY(RunFolder::Check(folder, request.resume(), job.id()));
  // Parent folders are deliberately not created. A missing parent means that the shared file system
  // is not mounted on this node.
  std::error_code error;
  fs::create_directory(folder, error);
  if (error && Exists(folder.parent_path()))
    return Invalid("cannot create ", folder.string(), ": ", error.message());
  const absl::Status visible = job.CheckVisible(folder.string());
  return visible.ok() ? visible : Prefixed("the run folder", visible);
}

// Handles a resume whose `submit` command could not read the run folder, and so could not carry
// over the previous job's overrides. Returns INVALID_ARGUMENT if a setting would change because an
// override was lost. Other changed settings are only printed.
absl::Status CompareWithEarlierJob(Job& job, const wire::RunRequest& request,
                                   const RunHistory& history) {
  if (history.periods().empty() || request.knows_history()) return absl::OkStatus();
  const stored::Period& period = history.periods().back();
  if (period.job() == job.id()) return absl::OkStatus();
  std::vector<std::string> given;
  for (const stored::Override& entry : request.overrides()) given.push_back(entry.key());
  const Overrides missing =
      CarriedOver({period.overrides().begin(), period.overrides().end()}, given);
  for (const SettingChange& change :
       ChangesBetween(history.SettingsOf(period), FlatSettingsIn(request.job_yaml()))) {
    for (const stored::Override& entry : missing) {
      if (!IsWithin(change.key, entry.key()) || IsAssigned(change.key, given)) continue;
      return Invalid("the run had the override ", entry.key(), "=", entry.value(),
                     ", which `submit` could not read in ", request.folder(),
                     "; pass it again, or another value");
    }
    job.Say(change.Describe());
  }
  return absl::OkStatus();
}

std::string DateOfRun(const Job& job, const RunHistory& history) {
  for (const stored::Period& period : history.periods()) {
    if (!period.date().empty()) return period.date();
  }
  return JobInputs::DateForTemplates(job.attempt().job_start);
}

// Returns INVALID_ARGUMENT if the job's own driver or worker programs have changed since it
// started. They are checksummed and not copied, because a program finds its libraries relative to
// its path.
absl::Status CheckProgramsAreUnchanged(const v1::JobSpec& spec, const fs::path& job_folder) {
  std::vector<std::string> programs;
  if (spec.has_driver()) programs.push_back(spec.driver());
  for (const v1::JobSpec::Workers& workers : spec.workers()) programs.push_back(workers.program());
  for (size_t i = 0; i < programs.size(); ++i) {
    const DeclaredWait wait(DeclaredWait::Limit::kIo, "reading " + programs[i]);
    const absl::StatusOr<stored::CheckpointFile> file = ChecksumFile(programs[i]);
    if (!file.ok()) continue;
    const std::string now = absl::StrCat(file->bytes(), " ", file->crc32c());
    const fs::path record = job_folder / absl::StrCat("program-", i);
    if (!Exists(record)) RH_TRY(StorageFailure(ReplaceFile(record, now)));
    if (ReadFile(record, 100).value_or(now) == now) continue;
    return Invalid(programs[i],
                   " has changed since the job started; --resume goes on with it as it is");
  }
  return absl::OkStatus();
}

// Starts the Weights & Biases run. A failure is an error on the job's first attempt. After a
// restart it is only a warning, and the job continues without Weights & Biases.
absl::Status StartWandb(Job& job, const v1::JobSpec& spec, const RunFolder& folder,
                        std::optional<WandbRun>& wandb) {
  absl::Status started = wandb ? wandb->Start(spec, folder) : absl::OkStatus();
  if (started.ok() || job.attempt().number == 0) return started;
  wandb.reset();
  job.Say(absl::StrCat("warning: ", started.message(), "; the job goes on without that tracker"));
  return absl::OkStatus();
}

}  // namespace

absl::Status ConcludeFailedStart(const Job& job, absl::Status failure) {
  wire::RunRequest request;
  if (!request.ParseFromString(job.argument())) return failure;
  // A job that claims a run folder removes the files that other jobs have pinned there. A job that
  // loses the race for the folder may therefore fail before it tries to claim it.
  if (RunFolder::HoldsRun(request.folder())) {
    absl::Status claimed = RunFolder::Check(request.folder(), /*resume=*/true, job.id());
    if (absl::IsInvalidArgument(claimed)) failure = std::move(claimed);
  }
  const std::optional<v1::Error> error = ErrorIn(failure);
  if (absl::IsInvalidArgument(failure) || (error && error->kind() == v1::Error::INVALID_JOB))
    ForgetStartRequest(request.folder(), request);
  return failure;
}

absl::StatusOr<ReceivedRun> ReceiveRun(Job& job) {
  wire::RunRequest request;
  if (!request.ParseFromString(job.argument()) || !request.has_job())
    return Invalid("the job's argument did not come from a job file");
  RH_TRY(PrepareFolder(job, request));
  const RunHistory history(request.folder());
  RH_TRY(CompareWithEarlierJob(job, request, history));
  RH_ASSIGN(PinnedFiles files, PinnedFiles::Pin(request, JobFolderIn(request.folder(), job.id()),
                                                DateOfRun(job, history)));
  request.clear_files();
  for (const std::string& notice : files.notices()) job.Say("warning: " + notice);
  RH_TRY(CheckProgramsAreUnchanged(request.job(), JobFolderIn(request.folder(), job.id())));
  // Reward actors on other nodes cannot read the driver's scratch folder.
  const fs::path layout = RewardRanks(request.job()) > 1 ? JobFolderIn(request.folder(), job.id())
                                                         : fs::path(job.scratch_folder());
  RH_ASSIGN(v1::JobSpec resolved, files.Resolve(request.job(), layout));
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "looking for the job's files");
  if (const absl::Status here = JobInputs::CheckPaths(resolved, files.copies()); !here.ok())
    return Invalid(here.message(), " on node ", job.node());
  return ReceivedRun{std::move(request), std::move(files), std::move(resolved)};
}

absl::StatusOr<std::unique_ptr<ClaimedRun>> ClaimedRun::Claim(Job& job, ReceivedRun received) {
  const v1::JobSpec& spec = received.request.job();
  const fs::path path = received.request.folder();
  std::optional<WandbRun> wandb;
  if (spec.log().has_wandb()) {
    RH_ASSIGN(wandb, WandbRun::Prepare(spec));
  }
  if (!RunFolder::HoldsRun(path)) {
    const absl::StatusOr<std::string> moved = SetAsideConflictingFiles(path);
    RH_TRY(StorageFailure(moved.status()));
    if (!moved->empty()) job.Say(*moved);
  }
  RH_ASSIGN(RunFolder folder,
            RunFolder::Claim(path, received.request.resume(), {job.id(), job.attempt().number},
                             job.attempt().job_start));
  if (received.request.evaluates())
    RH_TRY(StorageFailure(ReplaceFile(path / kEvaluationMarker, "")));
  job.RecordErrorsIn(folder.errors_file().string());
  RH_TRY(StartWandb(job, spec, folder, wandb));
  auto run =
      std::make_unique<ClaimedRun>(job, std::move(received), std::move(folder), std::move(wandb));
  if (run->history.periods().empty()) RH_TRY(run->BeginPeriod(1));
  return run;
}

ClaimedRun::ClaimedRun(Job& job, ReceivedRun received, RunFolder folder,
                       std::optional<WandbRun> wandb)
    : job(job),
      request(std::move(received.request)),
      files(std::move(received.files)),
      arguments(nlohmann::json::parse(JsonWithSecrets(FreeFormJson(request.job(), "arguments")))),
      folder(std::move(folder)),
      history(this->folder.path()),
      log(job, request.job(), this->folder, std::move(wandb)) {}

}  // namespace rankherd
