#include "training/roles/critic_role.h"

#include <algorithm>

#include "common/status.h"
#include "training/roles/call_checks.h"

namespace rankherd {

std::vector<Sequence> CriticRole::InOwnVocabulary(std::span<const Sequence> sequences) const {
  const auto last = static_cast<int32_t>(model_.actors().config.vocab_size - 1);
  std::vector<Sequence> own(sequences.begin(), sequences.end());
  for (Sequence& sequence : own) {
    for (int32_t& token : sequence.tokens) token = std::min(token, last);
  }
  return own;
}

absl::Status CriticRole::Check(std::span<const Sequence> given,
                               std::span<const Sequence> own) const {
  RH_TRY(CheckSequences(given, 1, policy_));
  return CheckSequences(own, 1, model_.actors().config);
}

Future<TokenValues> CriticRole::Values(std::span<const Sequence> sequences) {
  const std::vector<Sequence> own = InOwnVocabulary(sequences);
  if (const absl::Status checks = Check(sequences, own); !checks.ok())
    return Future<TokenValues>::Failed(checks);
  return RunForward(context_, model_.actors(), builtin::TrainedModel::kValues, own, {},
                    model_.memory_name());
}

Future<ValueLossResult> CriticRole::Backward(std::span<const Sequence> sequences,
                                             double value_clip) {
  model_.DropGradient();
  return Accumulate(sequences, value_clip);
}

Future<ValueLossResult> CriticRole::Accumulate(std::span<const Sequence> sequences,
                                               double value_clip) {
  const std::vector<Sequence> own = InOwnVocabulary(sequences);
  absl::Status checks = Check(sequences, own);
  checks.Update(CheckValueLossInputs(own, value_clip));
  wire::BackwardRequest request;
  (*request.mutable_settings())["value_clip"] = value_clip;
  return model_.Accumulate(checks, own, request).Then([](TrainedRole::Gradient gradient) {
    return ValueLossResult{gradient.metrics["vf_loss"], gradient.metrics["vf_clipfrac"]};
  });
}

}  // namespace rankherd
