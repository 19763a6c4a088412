#include "training/roles/call_checks.h"

#include <cmath>
#include <limits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/status.h"

namespace rankherd {
namespace {

constexpr double kLargest = std::numeric_limits<float>::max();
// This limit is the same as that of the job key optimizer.lr.
constexpr double kLargestRate = 1e6;

// Returns whether `value` is in [least, most]. The result is false for NaN.
bool IsBetween(double value, double least, double most) { return value >= least && value <= most; }

}  // namespace

absl::Status CheckRate(double lr) {
  if (IsBetween(lr, 0, kLargestRate)) return absl::OkStatus();
  return absl::OutOfRangeError(
      absl::StrCat("a learning rate is from 0 to ", kLargestRate, ", not ", lr));
}

absl::Status CheckLoss(const Loss& loss) {
  if (loss.objective != "ppo" && loss.objective != "gspo")
    return absl::OutOfRangeError("a loss's objective is ppo or gspo, not " + loss.objective);
  for (const auto& [is_valid, rule] :
       {std::pair(loss.clip_low >= 0, "clip_low is at least 0"),
        std::pair(loss.clip_high >= 0, "clip_high is at least 0"),
        std::pair(loss.dual_clip > 1, "dual_clip is above 1"),
        std::pair(loss.importance_cap >= 0, "importance_cap is at least 0"),
        std::pair(IsBetween(loss.kl_coef, -kLargest, kLargest), "kl_coef is finite"),
        std::pair(IsBetween(loss.entropy_coef, -kLargest, kLargest), "entropy_coef is finite")}) {
    if (!is_valid) return absl::OutOfRangeError(absl::StrCat("a loss's ", rule));
  }
  return absl::OkStatus();
}

absl::Status CheckSamples(std::span<const SampleView> samples, double temperature,
                          const ModelActors& models) {
  if (!IsBetween(temperature, 0, kLargest) || temperature == 0)
    return absl::OutOfRangeError("a temperature must be above 0");
  for (size_t i = 0; i < samples.size(); ++i) {
    const SampleView& sample = samples[i];
    if (sample.prompt.empty() || sample.response.empty())
      return absl::OutOfRangeError(absl::StrCat("sample ", i, " has an empty prompt or response"));
    RH_TRY(CheckPrompt(sample.prompt, sample.images, models));
    RH_TRY(CheckTokens(sample.response, models));
    if (!std::isfinite(sample.advantage))
      return absl::OutOfRangeError(
          absl::StrCat("sample ", i, " has an advantage that is not finite"));
    if (!IsBetween(sample.weight, 0, kLargest)) {
      return absl::OutOfRangeError(absl::StrCat("sample ", i, " has weight ", sample.weight,
                                                "; a sign goes in its advantage"));
    }
    for (const auto field :
         {&SampleView::old_logprobs, &SampleView::ref_logprobs, &SampleView::rollout_logprobs}) {
      const size_t wanted = (samples.front().*field).empty() ? 0 : sample.response.size();
      if ((sample.*field).size() == wanted) continue;
      return absl::OutOfRangeError(absl::StrCat(
          "sample ", i, " has ", (sample.*field).size(), " log-probs for ", sample.response.size(),
          " tokens; each kind has one for each token, or is empty in all samples"));
    }
  }
  return absl::OkStatus();
}

}  // namespace rankherd
