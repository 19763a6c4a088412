#include "worker/layers/router.h"

#include <cmath>
#include <tuple>

#include "worker/ops/pullback.h"

namespace rankherd {
namespace {

// Hides the experts outside each token's best groups. A group's score is the sum of its two best.
at::Tensor WithinBestGroups(const MoeSpec& spec, const at::Tensor& scores) {
  if (spec.chosen_groups == spec.groups) return scores;
  const at::Tensor by_group = scores.unflatten(1, {spec.groups, -1});
  const at::Tensor totals = std::get<0>(by_group.topk(2, 2)).sum(2);
  const at::Tensor penalties = at::full_like(totals, -INFINITY)
                                   .scatter_(1, std::get<1>(totals.topk(spec.chosen_groups, 1)), 0);
  return (by_group + penalties.unsqueeze(2)).flatten(1);
}

}  // namespace

ExpertChoices ChooseExperts(const MoeSpec& spec, const BlockParams& params,
                            const at::Tensor& tokens, const at::Tensor& replayed) {
  // The router runs in fp32. In bf16 its scores would often tie, and rounding would choose the
  // experts.
  const at::Tensor logits =
      at::linear(tokens.to(at::kFloat), params[Param::kRouter].to(at::kFloat));
  const bool is_sigmoid = spec.router == MoeSpec::Router::kSigmoid;
  const at::Tensor scores = is_sigmoid ? logits.sigmoid() : logits.softmax(1);
  const at::Tensor ranked = is_sigmoid ? Detached(scores) + params[Param::kRouterBias] : scores;
  auto [weights, experts] = WithinBestGroups(spec, ranked).topk(spec.per_token, 1);
  if (replayed.defined()) experts = at::where(replayed < 0, experts, replayed);
  // The weights of experts that do not have the best scores may all be 0.
  const bool has_best = !is_sigmoid && !replayed.defined();
  if (!has_best) weights = scores.gather(1, experts);
  if (spec.normalized) {
    const at::Tensor total = weights.sum(1, /*keepdim=*/true);
    weights = weights / (has_best ? total : total + 1e-20);
  }
  return {experts, spec.scale == 1 ? weights : weights * spec.scale};
}

}  // namespace rankherd
