// rankherd-grpo: the driver of a GRPO job, from its inputs to its final model.
#include <algorithm>
#include <limits>

#include "common/status.h"
#include "common/text.h"
#include "driver/inputs.h"
#include "driver/metrics.h"
#include "driver/reporter.h"
#include "driver/run_folder.h"
#include "driver/shipped_files.h"
#include "driver/trainer.h"
#include "rankherd/driver.h"
#include "rankherd/progress.h"

namespace rankherd {
namespace {

int TotalSteps(const v1::JobSpec& spec, int prompts) {
  if (spec.has_steps()) return spec.steps();
  const int64_t per_step = spec.data().prompts_per_step();
  const int64_t steps = (int64_t{spec.epochs()} * prompts + per_step - 1) / per_step;
  return static_cast<int>(std::min<int64_t>(steps, std::numeric_limits<int>::max()));
}

absl::StatusOr<ActorGroup<Reward>> StartReward(Job& job, const v1::JobSpec& spec) {
  RH_ASSIGN(
      const Gang gang,
      job.Spawn({.name = "reward", .program = std::string(kRewardWorker), .slotless_size = 1}));
  wire::RewardConfig config;
  *config.mutable_terms() = spec.reward();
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

absl::Status RunGrpo(Job& job) {
  wire::GrpoRun run;
  if (!run.ParseFromString(job.argument())) return Invalid("the job's argument is not a GRPO run");
  const v1::JobSpec& spec = run.job();

  // Whatever can be wrong with the job shows here, before anything is written to the run folder.
  RH_TRY(RunFolder::Check(run.folder(), run.resume()));
  RH_ASSIGN(const v1::JobSpec unpacked, UnpackFiles(run, job.scratch_folder()));
  RH_TRY(CheckPaths(job, unpacked, run.folder()));
  RH_ASSIGN(const ActorGroup<Reward> reward, StartReward(job, unpacked));
  RH_ASSIGN(JobInputs inputs,
            JobInputs::Load(unpacked, /*fetch_weights=*/true,
                            [&](const std::string& line) { job.ShowProgress(line); }));
  for (const std::string& notice : inputs.notices()) job.Say("warning: " + notice);

  RH_ASSIGN(const RunFolder folder, RunFolder::Claim(run.folder(), run.resume(), spec));
  job.RecordErrorsIn(folder.errors_file().string());
  if (run.resume())
    job.Say("the run folder holds no checkpoint, so training starts from the beginning");

  RH_ASSIGN(ModelActors models, StartModelActors(job, spec, inputs.model()));
  Trainer trainer(job, spec, inputs, std::move(models), reward, run.drills(),
                  folder.gradients_folder());
  RH_TRY(trainer.Begin());

  const int total_steps = TotalSteps(spec, inputs.prompt_count());
  job.Say(absl::StrCat("training for ", Count(total_steps, "step"), " on ",
                       Count(inputs.prompt_count(), "prompt")));
  Reporter reporter(inputs, total_steps);
  for (int finished = 0; finished < total_steps; ++finished) {
    RH_ASSIGN(const Step step, trainer.RunStep(finished + 1));
    const nlohmann::ordered_json metrics = StepMetrics(step, spec);
    if (spec.log().samples()) RH_TRY(folder.AppendSamples(SampleLines(step)));
    RH_TRY(folder.AppendMetrics(metrics.dump() + "\n"));
    RH_ASSIGN(const v1::StepReport report, reporter.Report(step, metrics));
    job.FinishStep(report);
  }

  job.SetPhase(total_steps, "export");
  RH_TRY(trainer.Export(folder.model_folder().string()));
  job.Say(absl::StrCat("the trained model is in ", folder.model_folder().string()));
  return absl::OkStatus();
}

}  // namespace
}  // namespace rankherd

int main() { return rankherd::RunDriver(rankherd::RunGrpo); }
