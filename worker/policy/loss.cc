#include "worker/policy/loss.h"

#include "worker/memory/device.h"

namespace rankherd {
namespace {

// Log-ratios are clamped to keep exp() finite, so that a target with a weight of 0 contributes 0
// and not NaN.
constexpr double kMaxLogRatio = 20;
constexpr double kMaxSequenceLogRatio = 10;
constexpr double kMaxTokenKl = 10;
constexpr double kDefaultDualClip = 3;

// Targets has the inputs of a policy objective. Each tensor is [targets].
struct Targets {
  // The log of the probability ratio between the current policy and the old one, which is the
  // policy before the step's first update.
  at::Tensor log_ratio;
  at::Tensor advantages;
  // The loss mask: 1 where the target has a weight, and 0 elsewhere.
  at::Tensor live;
  const wire::MicroBatch& batch;
  const wire::BackwardRequest& settings;
  const ProcessGroup& context;
};

struct Surrogate {
  at::Tensor loss;
  at::Tensor is_clipped;
};

at::Tensor Bounded(const at::Tensor& log_ratio) {
  return log_ratio.clamp(-kMaxLogRatio, kMaxLogRatio);
}

Surrogate ClipRatio(const at::Tensor& ratio, const Targets& targets) {
  const at::Tensor unclipped = -targets.advantages * ratio;
  const at::Tensor clipped = -targets.advantages * ratio.clamp(1 - targets.settings.clip_low(),
                                                               1 + targets.settings.clip_high());
  return {at::maximum(unclipped, clipped), clipped > unclipped};
}

// Returns, for each target, the mean of `values` over the target's response. The mean includes the
// parts of the response that other context-parallel ranks hold.
at::Tensor MeanOverResponse(const at::Tensor& values, const Targets& targets) {
  const at::Tensor responses = ToIndex(targets.batch.target_responses(), values.device());
  const at::Tensor sums = targets.context.AllReduce(
      values.new_zeros({2, targets.batch.responses()})
          .index_add_(1, responses, at::stack({values * targets.live, targets.live})),
      "loss.responses");
  return (sums[0] / sums[1].clamp_min(1)).index_select(0, responses);
}

// Computes PPO's clipped objective, with one ratio per token. For a negative advantage, the loss is
// also capped by the dual clip.
Surrogate Ppo(const Targets& targets) {
  const auto [loss, is_clipped] = ClipRatio(Bounded(targets.log_ratio).exp(), targets);
  const double most =
      targets.settings.has_dual_clip() ? targets.settings.dual_clip() : kDefaultDualClip;
  return {at::where(targets.advantages < 0, at::minimum(loss, -most * targets.advantages), loss),
          is_clipped};
}

// Computes GSPO's objective. A response has one ratio, which is the geometric mean of its tokens'
// ratios, but each token keeps its own gradient.
Surrogate Gspo(const Targets& targets) {
  const at::Tensor value = targets.log_ratio.detach();
  const at::Tensor log_ratio = targets.log_ratio - value + MeanOverResponse(value, targets);
  return ClipRatio(log_ratio.clamp_max(kMaxSequenceLogRatio).exp(), targets);
}

// An empty name stands for the default.
auto* ObjectiveNamed(std::string_view name) {
  if (name.empty() || name == "ppo") return Ppo;
  TORCH_CHECK(name == "gspo", "this worker has no objective '", name, "'");
  return Gspo;
}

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

LossTerms GrpoLoss(const at::Tensor& logprobs, const at::Tensor& entropy,
                   const wire::MicroBatch& batch, const wire::BackwardRequest& settings,
                   const ProcessGroup& context) {
  const auto field = [&](const auto& values) { return ToTensor(values, logprobs.options()); };
  const auto field_or_current = [&](const auto& values) {
    return values.empty() ? logprobs.detach() : field(values);
  };
  const at::Tensor weights = field(batch.target_weights());
  const at::Tensor live = (weights > 0).to(logprobs.scalar_type());
  const auto weighted = [&](const at::Tensor& values) { return (values * weights).sum(); };
  const auto token_mean = [&](const at::Tensor& values) {
    return (values * live).sum() / std::max<int64_t>(1, settings.live_targets());
  };

  const at::Tensor old = field_or_current(batch.old_logprobs());
  const at::Tensor log_ratio = logprobs - old;
  Surrogate surrogate = ObjectiveNamed(settings.objective())(
      {log_ratio, field(batch.advantages()), live, batch, settings, context});
  if (!batch.rollout_logprobs().empty()) {
    surrogate.loss = surrogate.loss * ImportanceWeights(old, field(batch.rollout_logprobs()),
                                                        settings.importance_cap());
  }

  LossTerms terms;
  terms.policy_gradient = weighted(surrogate.loss);
  terms.kl = weighted(TokenKl(logprobs, field_or_current(batch.ref_logprobs())));
  terms.total = terms.policy_gradient + settings.kl_coef() * terms.kl;
  if (settings.entropy_coef() != 0)
    terms.total = terms.total - settings.entropy_coef() * weighted(entropy);
  terms.clip_fraction = token_mean(surrogate.is_clipped);
  terms.ppo_kl = token_mean(-Bounded(log_ratio));
  terms.entropy = token_mean(entropy);
  return terms;
}

}  // namespace rankherd
