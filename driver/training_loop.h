// A GRPO job's steps, from wherever its run folder has come to until its last or a request to stop.
#pragma once

#include "driver/checkpointer.h"
#include "driver/reporter.h"
#include "driver/resume.h"
#include "driver/trainer.h"

namespace rankherd {

class TrainingLoop {
 public:
  struct Parts {
    Job& job;
    const v1::JobSpec& spec;
    JobInputs& inputs;
    const RunFolder& folder;
    Trainer& trainer;
    ActorGroup<Policy> policy;
    Identity identity;
  };

  // `restored` is what the policy holds, and has step 0 for the model as it came.
  // `saved_step` is that of the newest checkpoint.
  TrainingLoop(Parts parts, stored::Checkpoint restored, int saved_step);

  absl::Status Run();

 private:
  absl::Duration Elapsed() const;
  // The share of the job's time that went into the steps that it has kept.
  double Goodput() const;
  bool MustStop() const;
  // False if the step was given up before it changed anything.
  absl::StatusOr<bool> RunStep();
  absl::Status SaveAndStop();
  absl::Status Finish();

  const Parts parts_;
  const int total_steps_;
  // After the last finished step.
  stored::Checkpoint state_;
  Checkpointer checkpointer_;
  Reporter reporter_;
  absl::Duration longest_step_;
  // For the snapshot after the last step.
  absl::Duration waited_;
};

}  // namespace rankherd
