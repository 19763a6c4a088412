// A training job's steps, from wherever its run folder has come to until its last or a request to
// stop.
#pragma once

#include <memory>
#include <optional>

#include "rankherd/training.h"
#include "training/data/loaded_data.h"
#include "training/recovery/checkpointer.h"
#include "training/roles/policy_roles.h"
#include "training/roles/reward_role.h"
#include "training/roles/rollout_role.h"
#include "training/run/claimed_run.h"
#include "training/step_report.h"

namespace rankherd {

class TrainingLoop final : public WithRunInfo<Training> {
 public:
  struct Parts {
    std::unique_ptr<ClaimedRun> run;
    JobInputs inputs;
    ModelActors models;
    RewardActors reward;
    // What the policy holds. It has step 0 for the model as it came.
    stored::Checkpoint state;
    // That of the newest checkpoint.
    int saved_step;
    Descriptions descriptions;
  };

  explicit TrainingLoop(Parts parts);

  absl::Status Run(const Algorithm& algorithm) override;
  absl::Status EnterPhase(std::string_view name, std::string_view timing) override;

  Job& job() override { return job_; }
  int total_steps() const override { return step_.total_steps(); }
  Dataset& data() override { return data_; }
  Policy& policy() override { return policy_; }
  Reference* reference() override { return reference_ ? &*reference_ : nullptr; }
  Rollout& rollout() override { return rollout_; }
  Rewards& rewards() override { return rewards_; }

 private:
  void Announce();
  absl::Status RunSteps();
  // It is an error if no step of the run has made an update.
  int StepsOfThisJob() const;
  absl::Status CheckHasUpdated() const;
  absl::Duration Elapsed() const;
  // The share of the job's time that went into the steps that it has kept.
  double Goodput() const;
  bool ValidatesAfter(int step) const;
  bool MustStop() const;
  // Each is false if it was given up.
  absl::StatusOr<bool> RunStep();
  absl::StatusOr<bool> ValidateIfDue();
  // Ends the step under way. Returns its line of metrics, and completes its report.
  Metrics Account(StepResult& result);
  absl::Status Commit();
  absl::Status Save();
  absl::Status SaveAndStop();
  absl::Status Finish();

  Job& job_;
  StepLog& log_;
  const ModelActors models_;
  const RewardActors reward_;
  // After the last finished step.
  stored::Checkpoint state_;
  LoadedData data_;
  StepState step_;
  PolicyRole policy_;
  std::optional<ReferenceRole> reference_;
  RolloutRole rollout_;
  RewardRole rewards_;
  Checkpointer checkpointer_;
  const Descriptions descriptions_;

  Algorithm algorithm_;
  // EnterPhase() has told the algorithm to stop.
  bool given_up_ = false;
  // Why the latest step without an update made none.
  std::string no_update_;
  bool no_update_will_last_ = false;
  Pace pace_;
  absl::Duration longest_step_;
  absl::Duration longest_validation_;
  // For the snapshot after the last step.
  absl::Duration waited_;
};

}  // namespace rankherd
