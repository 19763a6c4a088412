#include "worker/trained/objectives.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "worker/ops/to_tensor.h"

namespace rankherd {
namespace {

constexpr double kMaxSequenceLogRatio = 10;

at::Tensor Clipped(const at::Tensor& ratio, const ObjectiveInputs& in) {
  return ratio.clamp(1 - in.Setting("clip_low", 0.2), 1 + in.Setting("clip_high", 0.2));
}

TargetLosses ClippedSurrogate(const at::Tensor& ratio, const ObjectiveInputs& in) {
  const at::Tensor unclipped = -in.advantages * ratio;
  const at::Tensor clipped = -in.advantages * Clipped(ratio, in);
  return {at::maximum(unclipped, clipped), {{"pg_clipfrac", clipped > unclipped}}};
}

// Returns, for each target, the mean of `values` over the target's response. The mean includes the
// parts of the response that other context-parallel ranks hold.
at::Tensor MeanOverResponse(const at::Tensor& values, const ObjectiveInputs& in) {
  const at::Tensor responses = ToIndex(in.batch.target_responses(), values.device());
  const at::Tensor sums =
      in.context.AllReduce(values.new_zeros({2, in.batch.responses()})
                               .index_add_(1, responses, at::stack({values * in.live, in.live})),
                           "loss.responses");
  return (sums[0] / sums[1].clamp_min(1)).index_select(0, responses);
}

// Computes PPO's clipped objective, with one ratio per token. For a negative advantage, the loss is
// also capped by the dual clip.
TargetLosses Ppo(const ObjectiveInputs& in) {
  TargetLosses found = ClippedSurrogate(Bounded(in.log_ratio).exp(), in);
  const at::Tensor most = -in.Setting("dual_clip", 3) * in.advantages;
  found.loss = at::where(in.advantages < 0, at::minimum(found.loss, most), found.loss);
  return found;
}

// Computes GSPO's objective. A response has one ratio, which is the geometric mean of its tokens'
// ratios, but each token keeps its own gradient.
TargetLosses Gspo(const ObjectiveInputs& in) {
  const at::Tensor value = in.log_ratio.detach();
  const at::Tensor log_ratio = in.log_ratio - value + MeanOverResponse(value, in);
  return ClippedSurrogate(log_ratio.clamp_max(kMaxSequenceLogRatio).exp(), in);
}

// Computes CISPO's objective. The clipped ratio is a constant weight, so a token whose ratio is
// clipped still has a gradient.
TargetLosses Cispo(const ObjectiveInputs& in) {
  const at::Tensor ratio = Bounded(in.log_ratio.detach()).exp();
  const at::Tensor clipped = Clipped(ratio, in);
  return {-clipped * in.advantages * in.logprobs, {{"pg_clipfrac", clipped != ratio}}};
}

// The loss is the weighted sum of the log-probs. If the weights are the derivatives of another loss
// with respect to the log-probs, the gradient is that of the other loss.
TargetLosses LinearInLogProbs(const ObjectiveInputs& in) { return {in.logprobs}; }

constexpr auto kObjectives = std::to_array<std::pair<std::string_view, Objective*>>(
    {{"ppo", Ppo}, {"gspo", Gspo}, {"cispo", Cispo}, {"linear", LinearInLogProbs}});

}  // namespace

double ObjectiveInputs::Setting(const std::string& name, double otherwise) const {
  const auto found = request.settings().find(name);
  return found == request.settings().end() ? otherwise : found->second;
}

absl::StatusOr<Objective*> ObjectiveNamed(std::string_view name) {
  for (const auto& [known, objective] : kObjectives) {
    if (name.empty() || name == known) return objective;
  }
  const auto name_of = [](std::string* out, const auto& row) { absl::StrAppend(out, row.first); };
  return absl::OutOfRangeError(absl::StrCat("there is no objective '", name, "'; there are ",
                                            absl::StrJoin(kObjectives, ", ", name_of)));
}

}  // namespace rankherd
