#include "worker/policy/loss.h"

#include "worker/model/device.h"

namespace rankherd {
namespace {

// Keeps exp() finite, so that a weight of 0 gives 0 and not NaN.
constexpr double kMaxLogRatio = 20;
constexpr double kMaxTokenKl = 10;
// For a negative advantage, the ratio beyond which the loss stops growing.
constexpr double kDualClip = 3;

}  // namespace

LossTerms GrpoLoss(const at::Tensor& logprobs, const at::Tensor& entropy,
                   const wire::MicroBatch& batch, const wire::BackwardRequest& settings) {
  const auto field = [&](const auto& values) { return ToTensor(values, logprobs.options()); };
  const auto field_or_current = [&](const auto& values) {
    return values.empty() ? logprobs.detach() : field(values);
  };
  const at::Tensor weights = field(batch.target_weights());
  const at::Tensor advantages = field(batch.advantages());
  const auto weighted = [&](const at::Tensor& values) { return (values * weights).sum(); };

  const at::Tensor log_ratio =
      (logprobs - field_or_current(batch.old_logprobs())).clamp(-kMaxLogRatio, kMaxLogRatio);
  const at::Tensor ratio = log_ratio.exp();
  const at::Tensor unclipped = -advantages * ratio;
  const at::Tensor clipped =
      -advantages * ratio.clamp(1 - settings.clip_low(), 1 + settings.clip_high());
  const at::Tensor pessimistic = at::maximum(unclipped, clipped);
  const at::Tensor token_loss =
      at::where(advantages < 0, at::minimum(pessimistic, -kDualClip * advantages), pessimistic);

  const at::Tensor gap =
      (field_or_current(batch.ref_logprobs()) - logprobs).clamp(-kMaxLogRatio, kMaxLogRatio);
  const at::Tensor token_kl = (gap.exp() - gap - 1).clamp(-kMaxTokenKl, kMaxTokenKl);

  LossTerms terms;
  terms.policy_gradient = weighted(token_loss);
  terms.kl = weighted(token_kl);
  terms.total = terms.policy_gradient + settings.kl_coef() * terms.kl;
  terms.clip_fraction = weighted(clipped > unclipped);
  terms.ppo_kl = weighted(-log_ratio);
  terms.entropy = weighted(entropy);
  return terms;
}

}  // namespace rankherd
