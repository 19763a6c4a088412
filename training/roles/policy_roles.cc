#include "training/roles/policy_roles.h"

#include <utility>

#include "training/roles/call_checks.h"

namespace rankherd {
namespace {

wire::BackwardRequest RequestFor(const Loss& loss) {
  wire::BackwardRequest request;
  request.set_temperature(loss.temperature);
  request.set_objective(loss.objective);
  *request.mutable_settings() = {loss.settings.begin(), loss.settings.end()};
  request.mutable_settings()->insert(
      {{"clip_low", loss.clip_low}, {"clip_high", loss.clip_high}, {"dual_clip", loss.dual_clip}});
  request.set_kl_coef(loss.kl_coef);
  request.set_entropy_coef(loss.entropy_coef);
  request.set_importance_cap(loss.importance_cap);
  return request;
}

BackwardResult PolicyResultOf(TrainedRole::Gradient gradient) {
  BackwardResult result = {.logprobs = std::move(gradient.outputs),
                           .metrics = std::move(gradient.metrics)};
  for (const auto& [name, field] :
       {std::pair("pg_loss", &result.pg_loss), std::pair("kl_loss", &result.kl_loss),
        std::pair("pg_clipfrac", &result.clip_fraction), std::pair("ppo_kl", &result.ppo_kl),
        std::pair("entropy", &result.entropy)}) {
    if (const auto named = result.metrics.extract(name)) *field = named.mapped();
  }
  return result;
}

}  // namespace

Future<TokenLogProbs> ReferenceRole::LogProbs(std::span<const Sequence> sequences,
                                              double temperature) {
  const TrainedActors& policy = models_.policy();
  if (const absl::Status status = CheckSequences(sequences, temperature, policy.config);
      !status.ok())
    return Future<TokenLogProbs>::Failed(status);
  wire::LogProbsRequest request;
  request.set_temperature(temperature);
  if (!HasReference(context_.spec)) {
    request.set_without_adapters(true);
    return RunForward(context_, policy, builtin::TrainedModel::kLogProbs, sequences, request,
                      "reference");
  }
  *request.mutable_drills() = context_.step.TakeDrills("reference");
  return RunForward(context_, models_.frozen.front(), builtin::FrozenModel::kLogProbs, sequences,
                    request, "reference");
}

Future<TokenLogProbs> PolicyRole::LogProbs(std::span<const Sequence> sequences,
                                           double temperature) {
  const TrainedActors& actors = model_.actors();
  if (const absl::Status status = CheckSequences(sequences, temperature, actors.config);
      !status.ok())
    return Future<TokenLogProbs>::Failed(status);
  wire::LogProbsRequest request;
  request.set_temperature(temperature);
  return RunForward(context_, actors, builtin::TrainedModel::kLogProbs, sequences, request,
                    model_.memory_name(), version());
}

Future<BackwardResult> PolicyRole::Backward(std::span<const Sequence> sequences, const Loss& loss) {
  model_.DropGradient();
  return Accumulate(sequences, loss);
}

Future<BackwardResult> PolicyRole::Accumulate(std::span<const Sequence> sequences,
                                              const Loss& loss) {
  absl::Status checks = CheckSequences(sequences, loss.temperature, model_.actors().config);
  checks.Update(CheckLoss(loss));
  checks.Update(CheckLossInputs(sequences, loss));
  return model_.Accumulate(checks, sequences, RequestFor(loss)).Then(PolicyResultOf);
}

}  // namespace rankherd
