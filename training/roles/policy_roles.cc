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
  const ModelConfig& config = own_ != nullptr ? own_->config : policy_.config;
  if (const absl::Status status = CheckSequences(sequences, temperature, config); !status.ok())
    return Future<TokenLogProbs>::Failed(status);
  wire::LogProbsRequest request;
  request.set_temperature(temperature);
  if (own_ == nullptr) {
    request.set_without_adapters(true);
    return RunForward(context_, policy_, builtin::TrainedModel::kLogProbs, sequences, request,
                      "reference");
  }
  const std::string& role = own_->role.name;
  *request.mutable_drills() = context_.step.TakeDrills(role);
  return RunForward(context_, *own_, builtin::FrozenModel::kLogProbs, sequences, request, role);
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
  if (checks.ok() && functions_.has_objective() &&
      loss.objective == context_.spec.grpo().objective()) {
    const absl::StatusOr<Future<BackwardResult>> backward = AccumulateOwnObjective(sequences, loss);
    if (backward.ok()) return *backward;
    checks = backward.status();
  }
  return model_.Accumulate(checks, sequences, RequestFor(loss)).Then(PolicyResultOf);
}

// Without old log-probs, the default objective has the gradient of a loss that is linear in the
// log-probs, with the negated advantages as its slopes. Unlike "linear", it keeps the weights
// apart, which the KL and entropy terms need.
absl::StatusOr<Future<BackwardResult>> PolicyRole::AccumulateOwnObjective(
    std::span<const Sequence> sequences, const Loss& loss) {
  RH_ASSIGN(const TokenLogProbs logprobs, LogProbs(sequences, loss.temperature).Get());
  RH_ASSIGN(const OwnFunctions::Linearized found,
            functions_.Linearize(sequences, logprobs, loss.importance_cap));
  std::vector<Sequence> linear(sequences.begin(), sequences.end());
  for (size_t i = 0; i < linear.size(); ++i) {
    linear[i].advantages = found.slopes[i];
    for (float& advantage : linear[i].advantages) advantage = -advantage;
    linear[i].old_logprobs.clear();
    linear[i].rollout_logprobs.clear();
  }
  const Loss plain = {
      .temperature = loss.temperature, .kl_coef = loss.kl_coef, .entropy_coef = loss.entropy_coef};
  return model_.Accumulate(absl::OkStatus(), linear, RequestFor(plain))
      .Then([loss = found.loss, kl = found.ppo_kl](TrainedRole::Gradient gradient) {
        BackwardResult result = PolicyResultOf(std::move(gradient));
        result.pg_loss = loss;
        result.ppo_kl = kl;
        return result;
      });
}

}  // namespace rankherd
