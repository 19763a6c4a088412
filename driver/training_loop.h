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
    Identity identity;
    // Of the driver.
    absl::Time start;
  };

  // `restored` is what the policy holds, and has step 0 for the model as it came.
  TrainingLoop(Parts parts, const ActorGroup<Policy>& policy, stored::Checkpoint restored);

  absl::Status Run();

 private:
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
};

}  // namespace rankherd
