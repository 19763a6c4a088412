#include "worker/trained/loss.h"

#include "runtime/exception.h"
#include "worker/ops/to_tensor.h"
#include "worker/trained/objectives.h"

namespace rankherd {
namespace {

constexpr double kMaxTokenKl = 10;

// Returns truncated importance sampling weights. They correct for tokens that were sampled with
// older weights, or with different numerics, than the trainer's.
at::Tensor ImportanceWeights(const at::Tensor& old, const at::Tensor& sampled, double cap) {
  return Bounded(old - sampled).exp().clamp_max(cap);
}

// Returns the k3 estimate of each token's KL divergence from the reference model.
at::Tensor TokenKl(const at::Tensor& logprobs, const at::Tensor& reference) {
  const at::Tensor gap = Bounded(reference - logprobs);
  return (gap.exp() - gap - 1).clamp(-kMaxTokenKl, kMaxTokenKl);
}

}  // namespace

LossTerms PolicyLoss(const at::Tensor& logprobs, const at::Tensor& entropy,
                     const wire::MicroBatch& batch, const wire::BackwardRequest& request,
                     const ProcessGroup& context) {
  const auto field = [&](const auto& values) { return ToTensor(values, logprobs.options()); };
  const auto field_or_current = [&](const auto& values) {
    return values.empty() ? logprobs.detach() : field(values);
  };
  const at::Tensor weights = field(batch.target_weights());
  const at::Tensor live = (weights != 0).to(logprobs.scalar_type());
  const auto weighted = [&](const at::Tensor& values) { return (values * weights).sum(); };
  const auto token_mean = [&](const at::Tensor& values) {
    return (values * live).sum() / std::max<int64_t>(1, request.live_targets());
  };

  const at::Tensor old = field_or_current(batch.old_logprobs());
  const at::Tensor log_ratio = logprobs - old;
  TargetLosses found = ValueOrThrow(ObjectiveNamed(request.objective()))(
      {logprobs, log_ratio, field(batch.advantages()), live, batch, request, context});
  if (!batch.rollout_logprobs().empty()) {
    found.loss = found.loss *
                 ImportanceWeights(old, field(batch.rollout_logprobs()), request.importance_cap());
  }

  const at::Tensor policy_gradient = weighted(found.loss);
  const at::Tensor kl = weighted(TokenKl(logprobs, field_or_current(batch.ref_logprobs())));
  LossTerms terms = {policy_gradient + request.kl_coef() * kl,
                     {{"pg_loss", policy_gradient},
                      {"kl_loss", kl},
                      {"ppo_kl", token_mean(-Bounded(log_ratio))},
                      {"entropy", token_mean(entropy)}}};
  if (request.entropy_coef() != 0)
    terms.total = terms.total - request.entropy_coef() * weighted(entropy);
  for (const auto& [name, values] : found.metrics) terms.metrics[name] = token_mean(values);
  return terms;
}

LossTerms ValueLoss(const at::Tensor& values, const wire::MicroBatch& batch,
                    const wire::BackwardRequest& request) {
  const auto field_or_current = [&](const auto& field) {
    return field.empty() ? values.detach() : ToTensor(field, values.options());
  };
  const at::Tensor weights = ToTensor(batch.target_weights(), values.options());
  const at::Tensor old = field_or_current(batch.old_values());
  const at::Tensor returns = field_or_current(batch.returns());
  const double clip = request.settings().at("value_clip");
  const at::Tensor error = (values - returns).square();
  const at::Tensor clipped_error = (values.clamp(old - clip, old + clip) - returns).square();
  const at::Tensor loss = 0.5 * (at::maximum(error, clipped_error) * weights).sum();
  const at::Tensor clipped = ((clipped_error > error) & (weights != 0)).sum(values.scalar_type());
  return {
      loss,
      {{"vf_loss", loss}, {"vf_clipfrac", clipped / std::max<int64_t>(1, request.live_targets())}}};
}

}  // namespace rankherd
