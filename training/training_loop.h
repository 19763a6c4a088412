// TrainingLoop runs a training job's steps, from the restored step until the last step or a request
// to stop.
#pragma once

#include <map>
#include <memory>
#include <optional>

#include "rankherd/training.h"
#include "training/data/loaded_data.h"
#include "training/recovery/checkpointer.h"
#include "training/recovery/committer.h"
#include "training/roles/critic_role.h"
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
    // This is null unless the job has `episode`.
    std::unique_ptr<ConversationLink> conversations;
    OwnFunctions functions;
    // The state that the models were restored to. Its step is 0 for the initial model.
    stored::Checkpoint state;
    // The report of that step, if the state comes from memory.
    v1::StepReport report;
    std::optional<SnapshotPlan> snapshots;
    // The step of the newest checkpoint, or 0 if there is none.
    int saved_step;
    Descriptions descriptions;
  };

  explicit TrainingLoop(Parts parts);

  absl::Status Run(const Algorithm& algorithm) override;
  absl::Status EnterPhase(std::string_view name, std::string_view timing) override;
  absl::Status LogValidation(const std::vector<Metrics>& responses) override {
    return log_.AddValidation(state_.step(), responses);
  }

  Job& job() override { return job_; }
  int total_steps() const override { return step_.total_steps(); }
  nlohmann::json& state() override { return algorithm_state_; }
  Dataset& data() override { return data_; }
  Policy& policy() override { return policy_; }
  Reference* reference() override { return reference_ ? &*reference_ : nullptr; }
  Rollout& rollout() override { return *rollout_; }
  Rewards& rewards() override { return rewards_; }
  Critic* critic() override { return critic_ ? &*critic_ : nullptr; }
  Reference* frozen(std::string_view name) override {
    const auto found = frozen_.find(name);
    return found == frozen_.end() ? nullptr : &found->second;
  }
  bool has_own_advantage() const override { return functions_.has_advantage(); }
  absl::StatusOr<std::vector<std::vector<double>>> OwnAdvantages(
      const std::vector<std::vector<double>>& groups) override {
    return functions_.Advantages(groups);
  }

 private:
  void MakeRoom();
  void Announce();
  absl::Status RunSteps();
  // Returns how many steps this job has trained, not counting earlier jobs of the same run.
  int StepsOfThisJob() const;
  // Returns REWARD_FAILED if no step of the run has made an update. It also does so if no step of
  // this job has made one, unless that could be by chance.
  absl::Status CheckHasUpdated() const;
  absl::Duration Elapsed() const;
  // Returns the fraction of the job's wall time that went into steps that were not lost to a fault.
  double Goodput() const;
  bool ValidatesAfter(int step) const;
  bool MustStop() const;
  // Returns whether the current step has updated a model.
  bool HasUpdated() const;
  // RunStep() and ValidateIfDue() return false if their work was abandoned because the job was
  // asked to stop.
  absl::StatusOr<bool> RunStep();
  absl::StatusOr<bool> ValidateIfDue();
  // Ends the current step, updates `state_` and completes `result.report`. Returns the step's line
  // of metrics.
  Metrics FinalizeStep(StepResult& result);
  absl::Status StoreAlgorithmState();
  // Returns SILENT_CORRUPTION if the weights of a role that is not trained have changed, or else
  // the error of an idle rollout replica. The trained roles check their weights in each update.
  absl::Status CheckOtherRoles();
  absl::Status AwaitSnapshot();
  // Commits `state_`. Once that is complete, `report_` is sent if it is new, and `lines` are said.
  absl::Status Commit(std::vector<std::string> lines = {});
  // Lets the controller restart the job on other slots if it has offered to. It returns only if the
  // job stays.
  absl::Status MoveIfOffered();
  absl::Status Save();
  // Saves the current step if checkpoint.keep_best keeps it.
  absl::Status SaveIfBest();
  absl::Status SaveAndStop();
  absl::Status Finish();

  Job& job_;
  StepLog& log_;
  const ModelActors models_;
  const RewardActors reward_;
  OwnFunctions functions_;
  // The training state after the last finished step.
  stored::Checkpoint state_;
  v1::StepReport report_;
  // The last step that this or an earlier driver has reported, or is about to.
  int reported_step_;
  nlohmann::json algorithm_state_;
  LoadedData data_;
  StepState step_;
  SamplerGap gap_;
  const std::unique_ptr<KeptSamples> kept_;
  const std::unique_ptr<RoutingLog> routing_;
  // This and `rollout_` are null in supervised fine-tuning.
  const std::unique_ptr<GenerationService> generation_;
  const RoleContext context_;
  // The policy comes first.
  std::vector<TrainedRole> trained_;
  PolicyRole policy_;
  std::optional<CriticRole> critic_;
  std::optional<ReferenceRole> reference_;
  std::map<std::string, ReferenceRole, std::less<>> frozen_;
  std::unique_ptr<EpisodeRole> episodes_;
  std::unique_ptr<RolloutRole> rollout_;
  RewardRole rewards_;
  Checkpointer checkpointer_;
  // The reason why the snapshots do not fit, or empty if they do.
  const std::string lack_of_room_;
  Committer committer_;
  const Descriptions descriptions_;

  Algorithm algorithm_;
  // This is true if EnterPhase() has returned CANCELLED to make the algorithm stop.
  bool abandoned_ = false;
  // Whether the current step has called CheckOtherRoles().
  bool has_checked_ = false;
  // The reason that the algorithm gave for the latest step that made no update.
  std::string no_update_;
  bool no_update_will_last_ = false;
  EtaEstimator eta_;
  absl::Duration longest_step_;
  absl::Duration longest_validation_;
  // The time that the loop was blocked by checkpointing after the previous step.
  absl::Duration checkpoint_wait_;
};

}  // namespace rankherd
