// rankherd-grpo: the driver of a GRPO job, from its inputs to its final model.
#include <algorithm>
#include <limits>

#include "common/status.h"
#include "common/text.h"
#include "driver/inputs.h"
#include "driver/metrics.h"
#include "driver/run_folder.h"
#include "driver/trainer.h"
#include "rankherd/driver.h"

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

// The terminal's view of a step.
class Reporter {
 public:
  explicit Reporter(int total_steps) : total_steps_(total_steps) {}

  v1::StepReport Report(int step, const nlohmann::ordered_json& metrics) {
    const double seconds = metrics["timing_s/step"];
    // Steps change their pace as responses change their length, so recent ones count most.
    pace_ = step == 1 ? seconds : 0.7 * pace_ + 0.3 * seconds;
    v1::StepReport report;
    report.set_step(step);
    report.set_total_steps(total_steps_);
    report.set_seconds_left(pace_ * (total_steps_ - step));
    const auto add = [&](std::string_view name, double value) {
      v1::StepReport::Figure& figure = *report.add_figures();
      figure.set_name(name);
      figure.set_value(value);
    };
    add("reward", metrics["critic/rewards/mean"]);
    add("tokens/s", metrics["perf/total_num_tokens"].get<double>() / seconds);
    return report;
  }

 private:
  const int total_steps_;
  double pace_ = 0;
};

absl::Status RunGrpo(Job& job) {
  wire::GrpoRun run;
  if (!run.ParseFromString(job.argument())) return Invalid("the job's argument is not a GRPO run");
  const v1::JobSpec& spec = run.job();

  // Whatever can be wrong with the job shows here, before the run folder is touched.
  RH_TRY(RunFolder::Check(run.folder(), run.resume()));
  RH_ASSIGN(const ActorGroup<Reward> reward, StartReward(job, spec));
  RH_ASSIGN(JobInputs inputs,
            JobInputs::Load(spec, /*fetch_weights=*/true,
                            [&](const std::string& line) { job.ShowProgress(line); }));
  for (const std::string& notice : inputs.notices()) job.Say("warning: " + notice);

  RH_ASSIGN(const RunFolder folder, RunFolder::Claim(run.folder(), run.resume(), spec));
  job.RecordErrorsIn(folder.errors_file().string());
  if (run.resume())
    job.Say("the run folder holds no checkpoint, so training starts from the beginning");

  RH_ASSIGN(ModelActors models, StartModelActors(job, spec, inputs.model()));
  Trainer trainer(job, spec, inputs, std::move(models), reward, run.drills());
  RH_TRY(trainer.SyncWeights(/*step=*/0));

  const int total_steps = TotalSteps(spec, inputs.prompt_count());
  job.Say(absl::StrCat("training for ", Count(total_steps, "step"), " on ",
                       Count(inputs.prompt_count(), "prompt")));
  Reporter reporter(total_steps);
  for (int finished = 0; finished < total_steps; ++finished) {
    RH_ASSIGN(const Step step, trainer.RunStep(finished + 1));
    const nlohmann::ordered_json metrics = StepMetrics(step, spec);
    if (spec.log().samples()) RH_TRY(folder.AppendSamples(SampleLines(step)));
    RH_TRY(folder.AppendMetrics(metrics.dump() + "\n"));
    job.FinishStep(reporter.Report(step.number, metrics));
  }

  job.SetPhase(total_steps, "export");
  RH_TRY(trainer.Export(folder.model_folder().string()));
  job.Say(absl::StrCat("the trained model is in ", folder.model_folder().string()));
  return absl::OkStatus();
}

}  // namespace
}  // namespace rankherd

int main() { return rankherd::RunDriver(rankherd::RunGrpo); }
