// CriticRole is the driver's side of the critic.
#pragma once

#include "training/roles/trained_role.h"

namespace rankherd {

class CriticRole final : public Critic {
 public:
  // `policy` is the config of the model whose tokens the critic reads.
  CriticRole(const RoleContext& context, TrainedRole& model, const ModelConfig& policy)
      : context_(context), model_(model), policy_(policy) {}

  int64_t version() const override { return model_.version(); }
  double scheduled_lr() const override { return model_.scheduled_lr(); }
  Future<TokenValues> Values(std::span<const Sequence> sequences) override;
  Future<ValueLossResult> Backward(std::span<const Sequence> sequences, double value_clip) override;
  Future<ValueLossResult> Accumulate(std::span<const Sequence> sequences,
                                     double value_clip) override;
  absl::StatusOr<UpdateResult> Update(std::optional<double> lr, double scale) override {
    return model_.Update(lr, scale);
  }

 private:
  // Models of one family pad their common vocabulary to different sizes, and the policy may sample
  // from its padding. This replaces each token that the critic lacks with the critic's last one.
  std::vector<Sequence> InOwnVocabulary(std::span<const Sequence> sequences) const;
  // Checks the sequences as the driver gave them, and as InOwnVocabulary() returned them.
  absl::Status Check(std::span<const Sequence> given, std::span<const Sequence> own) const;

  const RoleContext& context_;
  TrainedRole& model_;
  const ModelConfig& policy_;
};

}  // namespace rankherd
