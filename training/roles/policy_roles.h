// This file implements the driver's side of the policy and the reference, which are the two roles
// that compute the log-probs of given sequences.
#pragma once

#include "training/roles/own_functions.h"
#include "training/roles/trained_role.h"

namespace rankherd {

// This also serves a model that the job lists under `frozen`. With LoRA there are no reference
// actors, so `own` is null, and the policy's actors compute without their adapters.
class ReferenceRole final : public Reference {
 public:
  ReferenceRole(const RoleContext& context, const TrainedActors& policy, const FrozenActors* own)
      : context_(context), policy_(policy), own_(own) {}

  using Reference::LogProbs;
  Future<TokenLogProbs> LogProbs(std::span<const Sequence> sequences, double temperature) override;

 private:
  const RoleContext& context_;
  const TrainedActors& policy_;
  const FrozenActors* const own_;
};

class PolicyRole final : public Policy {
 public:
  PolicyRole(const RoleContext& context, TrainedRole& model, OwnFunctions& functions)
      : context_(context), model_(model), functions_(functions) {}

  int64_t version() const override { return model_.version(); }
  double scheduled_lr() const override { return model_.scheduled_lr(); }
  using Policy::Backward, Policy::LogProbs;
  Future<TokenLogProbs> LogProbs(std::span<const Sequence> sequences, double temperature) override;
  Future<BackwardResult> Backward(std::span<const Sequence> sequences, const Loss& loss) override;
  Future<BackwardResult> Accumulate(std::span<const Sequence> sequences, const Loss& loss) override;
  absl::StatusOr<UpdateResult> Update(std::optional<double> lr, double scale) override {
    return model_.Update(lr, scale);
  }
  absl::Status Export(const std::filesystem::path& folder) override {
    return model_.Write(std::filesystem::absolute(folder), {});
  }

 private:
  absl::StatusOr<Future<BackwardResult>> AccumulateOwnObjective(std::span<const Sequence> sequences,
                                                                const Loss& loss);

  const RoleContext& context_;
  TrainedRole& model_;
  OwnFunctions& functions_;
};

}  // namespace rankherd
