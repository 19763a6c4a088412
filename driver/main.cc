// rankherd-grpo: the driver of a GRPO job, from its inputs to its final model.

#include "common/status.h"
#include "driver/inputs.h"
#include "driver/run_folder.h"
#include "driver/shipped_files.h"
#include "driver/training_loop.h"
#include "plan/data_files.h"
#include "plan/gangs.h"
#include "rankherd/driver.h"
#include "rankherd/progress.h"

namespace rankherd {
namespace {

absl::StatusOr<ActorGroup<Reward>> StartReward(Job& job, const v1::JobSpec& spec) {
  RH_ASSIGN(
      const Gang gang,
      job.Spawn({.name = "reward", .program = std::string(kRewardWorker), .slotless_size = 1}));
  wire::RewardConfig config;
  *config.mutable_terms() = spec.reward();
  config.set_interpreter(spec.interpreter());
  *config.mutable_import_timeout() = spec.timeouts().startup();
  return gang.Create<Reward>("reward", config).Get();
}

// Every node needs the model and the run folder. Only this one needs the data and the rewards.
absl::Status CheckPaths(Job& job, const v1::JobSpec& spec, const fs::path& folder) {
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

absl::Status BeginResumed(Job& job, const RunFolder& folder, int step) {
  job.Say(step > 0 ? absl::StrCat("resumed from the checkpoint of step ", step)
                   : "the run folder holds no checkpoint, so training starts from the beginning");
  if (step > 0 || !Exists(folder.model_folder())) return absl::OkStatus();
  RH_ASSIGN(const fs::path earlier, folder.SetAsideResults());
  job.Say("the earlier model, metrics and samples are now in " + earlier.string());
  return absl::OkStatus();
}

// Only a job that has yet to train is refused for its tracker.
absl::Status StartWandb(Job& job, const v1::JobSpec& spec, const RunFolder& folder,
                        std::optional<WandbRun>& wandb) {
  absl::Status started = wandb ? wandb->Start(spec, folder) : absl::OkStatus();
  if (started.ok() || job.attempt().number == 0) return started;
  wandb.reset();
  job.Say(absl::StrCat("warning: ", started.message(), "; the job goes on without that tracker"));
  return absl::OkStatus();
}

absl::Status RunGrpo(Job& job) {
  wire::GrpoRun run;
  if (!run.ParseFromString(job.argument())) return Invalid("the job's argument is not a GRPO run");
  v1::JobSpec& spec = *run.mutable_job();
  // Once the job has trained, what it has saved itself comes first.
  const int resume_from = job.attempt().faulted_step == 0 ? run.resume_from() : 0;

  // Whatever can be wrong with the job shows here, before anything is written to the run folder.
  RH_TRY(RunFolder::Check(run.folder(), run.resume(), job.id()));
  RH_ASSIGN(v1::JobSpec unpacked, UnpackFiles(run, job.scratch_folder()));
  ReplaceDataFiles(unpacked, ExpandPattern);
  RH_TRY(CheckPaths(job, unpacked, run.folder()));
  RH_ASSIGN(const ActorGroup<Reward> reward, StartReward(job, unpacked));
  RH_ASSIGN(JobInputs inputs,
            JobInputs::Load(unpacked, /*fetch_weights=*/true,
                            [&](const std::string& line) { job.ShowProgress(line); }));
  for (const std::string& notice : inputs.notices()) job.Say("warning: " + notice);

  RH_ASSIGN(const Identity identity, IdentityOf(unpacked, inputs));
  RH_TRY(CheckResumable(RunFolder::CheckpointsIn(run.folder()), identity, resume_from));
  std::optional<WandbRun> wandb;
  if (spec.log().has_wandb()) {
    RH_ASSIGN(wandb, WandbRun::Prepare(spec));
  }

  RH_ASSIGN(const RunFolder folder,
            RunFolder::Claim(run.folder(), run.resume(), spec, {job.id(), job.attempt().number}));
  job.RecordErrorsIn(folder.errors_file().string());
  RH_TRY(StartWandb(job, spec, folder, wandb));

  RH_ASSIGN(const ModelActors models, StartModelActors(job, spec, inputs.model()));
  RH_ASSIGN(stored::Checkpoint state,
            RestorePolicy(job, folder, models.policy, PolicyMesh(spec), identity, resume_from));
  if (run.resume() && job.attempt().number == 0) RH_TRY(BeginResumed(job, folder, state.step()));
  RH_ASSIGN(const std::vector<int> saved, folder.checkpoints().Steps());
  const GrpoContext context = {
      job, spec, inputs, models, reward, run.drills(), TotalSteps(spec, inputs.prompt_count())};
  StepLog log(job, spec, folder, std::move(wandb));
  return TrainingLoop(context, folder, log, identity, std::move(state),
                      saved.empty() ? 0 : saved.front())
      .Run();
}

}  // namespace
}  // namespace rankherd

int main() { return rankherd::RunDriver(rankherd::RunGrpo); }
