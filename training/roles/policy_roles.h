// This file implements the driver's side of the policy and the reference, which are the two roles
// that compute the log-probs of given samples.
#pragma once

#include <optional>

#include "rankherd/models.h"
#include "training/roles/model_actors.h"
#include "training/roles/non_finite.h"
#include "training/run/run_folder.h"
#include "training/step_state.h"

namespace rankherd {

class ReferenceRole final : public Reference {
 public:
  ReferenceRole(const ModelActors& models, ActorGroup<builtin::Reference> actors,
                const v1::JobSpec& spec, StepState& step)
      : models_(models), actors_(std::move(actors)), spec_(spec), step_(step) {}

  Future<TokenLogProbs> LogProbs(std::span<const SampleView> samples, double temperature) override;

 private:
  const ModelActors& models_;
  const ActorGroup<builtin::Reference> actors_;
  const v1::JobSpec& spec_;
  StepState& step_;
};

class PolicyRole final : public Policy {
 public:
  PolicyRole(const ModelActors& models, Job& job, const v1::JobSpec& spec, StepState& step,
             const RunFolder& folder, int64_t version);

  int64_t version() const override { return version_; }
  double scheduled_lr() const override;
  Future<TokenLogProbs> LogProbs(std::span<const SampleView> samples, double temperature) override;
  Future<BackwardResult> Backward(std::span<const SampleView> samples, const Loss& loss) override;
  absl::StatusOr<UpdateResult> Update(std::optional<double> lr) override;
  absl::Status Export(const std::filesystem::path& folder) override;

  // Returns a NON_FINITE error if too many consecutive steps have skipped an update.
  absl::Status EndStep() { return non_finite_.EndStep(step_.number()); }

 private:
  absl::Status Write(const std::filesystem::path& folder, bool gradient);

  const ModelActors& models_;
  Job& job_;
  const v1::JobSpec& spec_;
  StepState& step_;
  const RunFolder& folder_;
  NonFiniteStreak non_finite_;
  int64_t version_;
  // The latest Backward() call. It is kept until Update() applies its gradient.
  std::optional<Future<std::vector<wire::BackwardReply>>> backward_;
  bool warned_of_pinning_ = false;
};

}  // namespace rankherd
