#include "driver/training_loop.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "absl/time/clock.h"
#include "common/status.h"
#include "common/text.h"
#include "driver/metrics.h"
#include "driver/time_limit.h"
#include "plan/durations.h"
#include "plan/gangs.h"

namespace rankherd {
namespace {

int TotalSteps(const v1::JobSpec& spec, int prompts) {
  if (spec.has_steps()) return spec.steps();
  const int64_t per_step = spec.data().prompts_per_step();
  const int64_t steps = (int64_t{spec.epochs()} * prompts + per_step - 1) / per_step;
  return static_cast<int>(std::min<int64_t>(steps, std::numeric_limits<int>::max()));
}

}  // namespace

TrainingLoop::TrainingLoop(Parts parts, stored::Checkpoint restored, int saved_step)
    : parts_(std::move(parts)),
      total_steps_(TotalSteps(parts_.spec, parts_.inputs.prompt_count())),
      state_(std::move(restored)),
      checkpointer_(parts_.job, parts_.spec, parts_.folder, parts_.inputs.model().folder(),
                    parts_.policy, saved_step),
      reporter_(parts_.inputs, total_steps_) {
  state_.clear_files();
  if (state_.job() != parts_.job.id()) state_.set_step_seconds(0);
  state_.set_job(parts_.job.id());
  *state_.mutable_identity() = {parts_.identity.begin(), parts_.identity.end()};
}

absl::Status TrainingLoop::Run() {
  RH_TRY(parts_.folder.CutBackTo(state_.step()));
  parts_.trainer.Begin(state_);
  if (state_.step() > 0) RH_TRY(parts_.policy.Broadcast(Policy::kCommit, state_).Get());
  if (state_.step() < total_steps_) {
    parts_.job.Say(absl::StrCat("training for ", Count(total_steps_ - state_.step(), "step"),
                                " on ", Count(parts_.inputs.prompt_count(), "prompt")));
  } else if (state_.step() > total_steps_) {
    parts_.job.Say(absl::StrCat("warning: the job ends at step ", total_steps_,
                                ", and the model will be that of step ", state_.step(),
                                "; --resume-from chooses an earlier one"));
  }
  while (state_.step() < total_steps_) {
    if (MustStop()) return SaveAndStop();
    RH_ASSIGN(const bool finished, RunStep());
    if (!finished) return SaveAndStop();
  }
  return Finish();
}

absl::Duration TrainingLoop::Elapsed() const {
  return absl::Now() - parts_.job.attempt().job_start;
}

double TrainingLoop::Goodput() const {
  return state_.step_seconds() / absl::ToDoubleSeconds(Elapsed());
}

bool TrainingLoop::MustStop() const {
  // Without a first step, a job that is requeued would never get anywhere.
  const bool has_advanced = state_.step_seconds() > 0;
  return parts_.job.stop_requested() || (has_advanced && parts_.spec.has_time_limit() &&
                                         OutOfTime(DurationOf(parts_.spec.time_limit()), Elapsed(),
                                                   longest_step_, checkpointer_.longest_save()));
}

absl::StatusOr<bool> TrainingLoop::RunStep() {
  const auto go_on = [&]() -> absl::StatusOr<bool> {
    RH_TRY(checkpointer_.Poll());
    return !parts_.job.stop_requested();
  };
  RH_ASSIGN(std::optional<Step> step, parts_.trainer.RunStep(state_.step() + 1, go_on));
  if (!step) return false;
  longest_step_ = std::max(longest_step_, step->timings.at("step"));
  parts_.trainer.Describe(state_);
  state_.set_step(step->number);
  state_.set_step_seconds(state_.step_seconds() + absl::ToDoubleSeconds(step->timings.at("step")));
  step->timings["save_checkpoint"] = waited_;

  // The lines come first. A driver that goes back to an earlier step can cut them, and none could
  // make them again.
  nlohmann::ordered_json metrics = StepMetrics(*step, parts_.spec);
  metrics["perf/goodput"] = Goodput();
  if (parts_.spec.log().samples()) RH_TRY(parts_.folder.AppendSamples(SampleLines(*step)));
  RH_TRY(parts_.folder.AppendMetrics(metrics.dump() + "\n"));
  RH_TRY(parts_.policy.Broadcast(Policy::kCommit, state_).Get());
  RH_ASSIGN(const v1::StepReport report, reporter_.Report(*step, metrics));
  parts_.job.FinishStep(report);

  const absl::Time before = absl::Now();
  RH_TRY(checkpointer_.SaveIfDue(state_));
  waited_ = absl::Now() - before;
  return true;
}

absl::Status TrainingLoop::SaveAndStop() {
  parts_.job.SetPhase(state_.step(), "checkpoint");
  RH_TRY(checkpointer_.SaveNow(state_));
  parts_.job.Say(absl::StrCat("stopped after step ", state_.step(), " of ", total_steps_,
                              parts_.job.stop_requested() ? "" : ", for time_limit"));
  parts_.job.MarkResumable();
  return absl::OkStatus();
}

absl::Status TrainingLoop::Finish() {
  if (SavesCheckpoints(parts_.spec)) {
    parts_.job.SetPhase(state_.step(), "checkpoint");
    RH_TRY(checkpointer_.SaveNow(state_));
  }
  parts_.job.SetPhase(state_.step(), "export");
  RH_TRY(RunFolder::CheckOwner(parts_.folder.path(), parts_.folder.owner()));
  RH_TRY(parts_.trainer.Export(parts_.folder.model_folder().string()));
  if (const int restarts = parts_.job.attempt().number; restarts > 0) {
    parts_.job.Say(absl::StrCat("with ", Count(restarts, "restart"), ", ",
                                std::lround(100 * Goodput()),
                                "% of the job's time went into steps that were kept"));
  }
  parts_.job.Say(absl::StrCat("the trained model is in ", parts_.folder.model_folder().string()));
  return absl::OkStatus();
}

}  // namespace rankherd
