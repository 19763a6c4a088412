// A GRPO job's steps, from wherever its run folder has come to until its last or a request to stop.
#pragma once

#include "driver/checkpointer.h"
#include "driver/guards.h"
#include "driver/reporter.h"
#include "driver/resume.h"
#include "driver/step_log.h"
#include "driver/trainer.h"

namespace rankherd {

int TotalSteps(const v1::JobSpec& spec, int prompts);

class TrainingLoop {
 public:
  // `restored` is what the policy holds, and has step 0 for the model as it came.
  // `saved_step` is that of the newest checkpoint.
  TrainingLoop(const GrpoContext& context, const RunFolder& folder, StepLog& log,
               const Identity& identity, stored::Checkpoint restored, int saved_step);

  absl::Status Run();

 private:
  absl::Status RunSteps();
  // Leaves the phase as it is, for the error that follows.
  absl::Status KeepFinishedSteps();
  absl::Duration Elapsed() const;
  // The share of the job's time that went into the steps that it has kept.
  double Goodput() const;
  bool MustStop() const;
  absl::StatusOr<bool> MayGoOn();
  // Each is false if it was given up.
  absl::StatusOr<bool> RunStep();
  absl::StatusOr<bool> ValidateIfDue();
  absl::Status Commit();
  absl::Status Save();
  absl::Status SaveAndStop();
  absl::Status Finish();

  const GrpoContext& context_;
  Job& job_;
  const RunFolder& folder_;
  StepLog& log_;
  // After the last finished step.
  stored::Checkpoint state_;
  Sampler sampler_;
  Trainer trainer_;
  Checkpointer checkpointer_;
  Reporter reporter_;
  Guards guards_;
  absl::Duration longest_step_;
  absl::Duration longest_validation_;
  // For the snapshot after the last step.
  absl::Duration waited_;
};

}  // namespace rankherd
