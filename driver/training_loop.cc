#include "driver/training_loop.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "absl/time/clock.h"
#include "common/status.h"
#include "common/text.h"
#include "driver/step_trace.h"
#include "driver/time_limit.h"
#include "driver/validation.h"
#include "plan/durations.h"
#include "plan/gangs.h"

namespace rankherd {

int TotalSteps(const v1::JobSpec& spec, int prompts) {
  if (spec.has_steps()) return spec.steps();
  const int64_t per_step = spec.data().prompts_per_step();
  const int64_t steps = (int64_t{spec.epochs()} * prompts + per_step - 1) / per_step;
  return static_cast<int>(std::min<int64_t>(steps, std::numeric_limits<int>::max()));
}

TrainingLoop::TrainingLoop(const GrpoContext& context, const RunFolder& folder, StepLog& log,
                           const Identity& identity, stored::Checkpoint restored, int saved_step)
    : context_(context),
      job_(context.job),
      folder_(folder),
      log_(log),
      state_(std::move(restored)),
      sampler_(context),
      trainer_(context, sampler_, folder.gradients_folder(), state_),
      checkpointer_(job_, context.spec, folder, context.inputs.model().folder(),
                    context.models.policy, saved_step),
      reporter_(context.inputs, context.total_steps),
      guards_(context.spec) {
  state_.clear_files();
  if (state_.job() != job_.id()) state_.set_step_seconds(0);
  state_.set_job(job_.id());
  *state_.mutable_identity() = {identity.begin(), identity.end()};
}

absl::Status TrainingLoop::Run() {
  absl::Status status = RunSteps();
  const std::optional<v1::Error> error = ErrorIn(status);
  // Only a reward fails on a response, and never in the middle of an update.
  if (!error || !error->evidence().fields().contains("response")) return status;
  if (const absl::Status kept = KeepFinishedSteps(); !kept.ok())
    job_.Say(absl::StrCat("warning: that step was not saved: ", kept.message()));
  return status;
}

absl::Status TrainingLoop::KeepFinishedSteps() {
  if (state_.step() == 0 || !SavesCheckpoints(context_.spec)) return absl::OkStatus();
  job_.Say(absl::StrCat("a reward has failed; saving step ", state_.step(), " for --resume"));
  if (!state_.unvalidated_metrics().empty())
    RH_TRY(log_.AddMetrics(Metrics::parse(state_.unvalidated_metrics())));
  RH_TRY(log_.CatchUp());
  return checkpointer_.SaveNow(state_);
}

absl::Status TrainingLoop::RunSteps() {
  const int total_steps = context_.total_steps;
  RH_TRY(log_.Begin(state_));
  if (state_.step() > 0) RH_TRY(Commit());
  if (state_.step() < total_steps) {
    job_.Say(absl::StrCat("training for ", Count(total_steps - state_.step(), "step"), " on ",
                          Count(context_.inputs.prompt_count(), "prompt")));
  } else if (state_.step() > total_steps) {
    job_.Say(absl::StrCat("warning: the job ends at step ", total_steps,
                          ", and the model will be that of step ", state_.step(),
                          "; --resume-from chooses an earlier one"));
  }
  if (const int traced = context_.spec.log().trace_step();
      traced > total_steps && job_.attempt().number == 0) {
    job_.Say(absl::StrCat("warning: log.trace_step is ", traced, ", and the last step is ",
                          total_steps));
  }
  RH_ASSIGN(bool goes_on, ValidateIfDue());
  while (goes_on && state_.step() < total_steps) {
    if (MustStop()) return SaveAndStop();
    RH_ASSIGN(goes_on, RunStep());
  }
  return goes_on ? Finish() : SaveAndStop();
}

absl::Duration TrainingLoop::Elapsed() const { return absl::Now() - job_.attempt().job_start; }

double TrainingLoop::Goodput() const {
  return state_.step_seconds() / absl::ToDoubleSeconds(Elapsed());
}

bool TrainingLoop::MustStop() const {
  const v1::JobSpec& spec = context_.spec;
  // Without a first step, a job that is requeued would never get anywhere.
  const bool has_advanced = state_.step_seconds() > 0;
  const absl::Duration next_step =
      longest_step_ +
      (ValidatesAfter(state_.step() + 1, context_) ? longest_validation_ : absl::ZeroDuration());
  return job_.stop_requested() || (has_advanced && spec.has_time_limit() &&
                                   OutOfTime(DurationOf(spec.time_limit()), Elapsed(), next_step,
                                             checkpointer_.longest_save()));
}

absl::StatusOr<bool> TrainingLoop::MayGoOn() {
  RH_TRY(checkpointer_.Poll());
  return !job_.stop_requested();
}

absl::Status TrainingLoop::Commit() {
  return context_.models.policy.Broadcast(Policy::kCommit, state_).Get().status();
}

absl::StatusOr<bool> TrainingLoop::RunStep() {
  const int number = state_.step() + 1;
  const bool traced = number == context_.spec.log().trace_step();
  if (traced) BeginTrace(context_);
  RH_ASSIGN(std::optional<Step> step, trainer_.RunStep(number, [&] { return MayGoOn(); }));
  if (!step) return false;
  longest_step_ = std::max(longest_step_, step->timings.at("step"));
  trainer_.Describe(state_);
  state_.set_step(number);
  state_.set_step_seconds(state_.step_seconds() + absl::ToDoubleSeconds(step->timings.at("step")));
  step->timings["save_checkpoint"] = waited_;

  // The lines come before the commit. A driver that goes back to an earlier step can cut them, and
  // none could make them again. One that waits for validation is committed with the step.
  Metrics metrics = StepMetrics(*step, context_.spec);
  metrics["perf/goodput"] = Goodput();
  log_.AddSamples(*step);
  if (ValidatesAfter(number, context_)) {
    state_.set_unvalidated_metrics(metrics.dump());
  } else {
    RH_TRY(log_.AddMetrics(metrics));
  }
  RH_TRY(Commit());
  RH_ASSIGN(const v1::StepReport report, reporter_.Report(*step, metrics));
  job_.FinishStep(report);
  for (const std::string& warning : guards_.Check(*step, metrics)) job_.Say("warning: " + warning);
  if (traced) RH_TRY(EndTrace(context_, folder_.trace_file(number)));

  RH_ASSIGN(const bool goes_on, ValidateIfDue());
  if (!goes_on) return false;
  const absl::Time before = absl::Now();
  if (!log_.is_behind()) RH_TRY(checkpointer_.SaveIfDue(state_));
  waited_ = absl::Now() - before;
  return true;
}

absl::StatusOr<bool> TrainingLoop::ValidateIfDue() {
  if (state_.unvalidated_metrics().empty()) return true;
  Metrics metrics = Metrics::parse(state_.unvalidated_metrics());
  if (context_.spec.data().has_validation()) {
    const absl::Time start = absl::Now();
    RH_ASSIGN(const std::optional<Metrics> results,
              Validate(context_, sampler_, state_, [&] { return MayGoOn(); }));
    // The job that resumes this one cuts the line off, and validates.
    if (!results) {
      RH_TRY(log_.AddMetrics(metrics));
      return false;
    }
    const absl::Duration taken = absl::Now() - start;
    longest_validation_ = std::max(longest_validation_, taken);
    state_.set_step_seconds(state_.step_seconds() + absl::ToDoubleSeconds(taken));
    metrics.update(*results);
    metrics["timing_s/testing"] = absl::ToDoubleSeconds(taken);
    job_.Say(DescribeValidation(state_.step(), *results));
  }
  RH_TRY(log_.AddMetrics(metrics));
  state_.clear_unvalidated_metrics();
  RH_TRY(Commit());
  return true;
}

absl::Status TrainingLoop::Save() {
  job_.SetPhase(state_.step(), "checkpoint");
  RH_TRY(log_.CatchUp());
  return checkpointer_.SaveNow(state_);
}

absl::Status TrainingLoop::SaveAndStop() {
  RH_TRY(Save());
  job_.Say(absl::StrCat("stopped after step ", state_.step(), " of ", context_.total_steps,
                        job_.stop_requested() ? "" : ", for time_limit"));
  log_.Close();
  job_.MarkResumable();
  return absl::OkStatus();
}

absl::Status TrainingLoop::Finish() {
  RH_TRY(SavesCheckpoints(context_.spec) ? Save() : log_.CatchUp());
  job_.SetPhase(state_.step(), "export");
  RH_TRY(RunFolder::CheckOwner(folder_.path(), folder_.owner()));
  RH_TRY(trainer_.Export(folder_.model_folder().string()));
  if (const int restarts = job_.attempt().number; restarts > 0) {
    job_.Say(absl::StrCat("with ", Count(restarts, "restart"), ", ", std::lround(100 * Goodput()),
                          "% of the job's time went into steps that were kept"));
  }
  log_.Close();
  job_.Say(absl::StrCat("the trained model is in ", folder_.model_folder().string()));
  return absl::OkStatus();
}

}  // namespace rankherd
