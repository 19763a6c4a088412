// This file implements the driver's side of the policy and the reference, which are the two roles
// that compute the log-probs of given sequences.
#pragma once

#include <optional>

#include "rankherd/models.h"
#include "training/roles/generation_service.h"
#include "training/roles/model_actors.h"
#include "training/roles/non_finite.h"
#include "training/run/run_folder.h"
#include "training/step_state.h"

namespace rankherd {

class ReferenceRole final : public Reference {
 public:
  ReferenceRole(const ModelActors& models, ActorGroup<builtin::Reference> actors,
                GenerationService& generation, const v1::JobSpec& spec, StepState& step)
      : models_(models),
        actors_(std::move(actors)),
        generation_(generation),
        spec_(spec),
        step_(step) {}

  using Reference::LogProbs;
  Future<TokenLogProbs> LogProbs(std::span<const Sequence> sequences, double temperature) override;

 private:
  const ModelActors& models_;
  const ActorGroup<builtin::Reference> actors_;
  GenerationService& generation_;
  const v1::JobSpec& spec_;
  StepState& step_;
};

class PolicyRole final : public Policy {
 public:
  PolicyRole(const ModelActors& models, GenerationService& generation, Job& job,
             const v1::JobSpec& spec, StepState& step, const RunFolder& folder, int64_t version);

  int64_t version() const override { return version_; }
  double scheduled_lr() const override;
  using Policy::Backward, Policy::LogProbs;
  Future<TokenLogProbs> LogProbs(std::span<const Sequence> sequences, double temperature) override;
  Future<BackwardResult> Backward(std::span<const Sequence> sequences, const Loss& loss) override;
  Future<BackwardResult> Accumulate(std::span<const Sequence> sequences, const Loss& loss) override;
  absl::StatusOr<UpdateResult> Update(std::optional<double> lr, double scale) override;
  absl::Status Export(const std::filesystem::path& folder) override;

  // Returns a NON_FINITE error if too many consecutive steps have skipped an update.
  absl::Status EndStep() { return non_finite_.EndStep(step_.number()); }

 private:
  // Waits for `backward_`, and clears it. Returns the ranks' replies to the first call that found a
  // non-finite gradient, or otherwise to the last call.
  absl::StatusOr<std::vector<wire::BackwardReply>> AwaitGradient();
  absl::Status Write(const std::filesystem::path& folder, bool gradient);

  const ModelActors& models_;
  GenerationService& generation_;
  Job& job_;
  const v1::JobSpec& spec_;
  StepState& step_;
  const RunFolder& folder_;
  NonFiniteStreak non_finite_;
  int64_t version_;
  // The calls that make up the stored gradient. They are kept until Update() applies it.
  std::vector<Future<std::vector<wire::BackwardReply>>> backward_;
  bool warned_of_pinning_ = false;
};

}  // namespace rankherd
