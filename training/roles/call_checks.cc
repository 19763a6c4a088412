#include "training/roles/call_checks.h"

#include <algorithm>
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
constexpr std::string_view kLinear = "linear";

// Returns whether `value` is in [least, most]. The result is false for NaN.
bool IsBetween(double value, double least, double most) { return value >= least && value <= most; }

template <class... Parts>
absl::Status BadSequence(size_t index, const Parts&... parts) {
  return absl::OutOfRangeError(absl::StrCat("sequence ", index, " ", parts...));
}

// Checks that each list of a sequence has one entry for each token. `first` is the call's first
// sequence, which decides the optional lists that all must have.
absl::Status CheckLengths(size_t index, const Sequence& sequence, const Sequence& first) {
  const size_t tokens = sequence.tokens.size();
  for (const size_t size :
       {sequence.mask.size(), sequence.weights.size(), sequence.advantages.size()}) {
    if (size == 0 || size == tokens) continue;
    return BadSequence(index, "has ", tokens, " tokens, and a mask, weights or advantages for ",
                       size);
  }
  for (const auto& [field, kind] : {std::pair(&Sequence::old_logprobs, "log-probs"),
                                    {&Sequence::ref_logprobs, "log-probs"},
                                    {&Sequence::rollout_logprobs, "log-probs"},
                                    {&Sequence::old_values, "values"},
                                    {&Sequence::returns, "returns"}}) {
    if ((sequence.*field).size() == ((first.*field).empty() ? 0 : tokens)) continue;
    return BadSequence(index, "has ", (sequence.*field).size(), " ", kind, " for ", tokens,
                       " tokens; each kind has one for each token, or is empty in all sequences");
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckScale(double scale) {
  if (IsBetween(scale, -kLargest, kLargest)) return absl::OkStatus();
  return absl::OutOfRangeError(absl::StrCat("a gradient's scale is finite, not ", scale));
}

absl::Status CheckRate(double lr) {
  if (IsBetween(lr, 0, kLargestRate)) return absl::OkStatus();
  return absl::OutOfRangeError(
      absl::StrCat("a learning rate is from 0 to ", kLargestRate, ", not ", lr));
}

absl::Status CheckLoss(const Loss& loss) {
  for (const auto& [is_valid, rule] :
       {std::pair(loss.clip_low >= 0, "clip_low is at least 0"),
        std::pair(loss.clip_high >= 0, "clip_high is at least 0"),
        std::pair(loss.dual_clip > 1, "dual_clip is above 1"),
        std::pair(loss.importance_cap >= 0, "importance_cap is at least 0"),
        std::pair(IsBetween(loss.kl_coef, -kLargest, kLargest), "kl_coef is finite"),
        std::pair(IsBetween(loss.entropy_coef, -kLargest, kLargest), "entropy_coef is finite"),
        std::pair(loss.objective != kLinear || (loss.kl_coef == 0 && loss.entropy_coef == 0),
                  "kl_coef and entropy_coef are 0 if it is linear")}) {
    if (!is_valid) return absl::OutOfRangeError(absl::StrCat("a loss's ", rule));
  }
  return absl::OkStatus();
}

absl::Status CheckSequences(std::span<const Sequence> sequences, double temperature,
                            const ModelConfig& config) {
  if (!IsBetween(temperature, 0, kLargest) || temperature == 0)
    return absl::OutOfRangeError("a temperature must be above 0");
  for (size_t i = 0; i < sequences.size(); ++i) {
    const Sequence& sequence = sequences[i];
    if (sequence.prefix == nullptr || sequence.prefix->tokens.empty() || sequence.tokens.empty())
      return BadSequence(i, "has an empty prompt or response");
    if (i == 0 || sequence.prefix != sequences[i - 1].prefix)
      RH_TRY(CheckPrompt(sequence.prefix->tokens, sequence.prefix->images, config));
    RH_TRY(CheckTokens(sequence.tokens, config));
    RH_TRY(CheckLengths(i, sequence, sequences.front()));
  }
  return absl::OkStatus();
}

absl::Status CheckLossInputs(std::span<const Sequence> sequences, const Loss& loss) {
  const bool is_linear = loss.objective == kLinear;
  const auto is_finite = [](float value) { return std::isfinite(value); };
  for (size_t i = 0; i < sequences.size(); ++i) {
    const Sequence& sequence = sequences[i];
    if (!std::ranges::all_of(sequence.advantages, is_finite))
      return BadSequence(i, "has an advantage that is not finite");
    if (!std::ranges::all_of(sequence.weights, is_finite))
      return BadSequence(i, "has a weight that is not finite");
    if (!is_linear && std::ranges::any_of(sequence.weights, [](float value) { return value < 0; }))
      return BadSequence(i, "has a negative weight; a sign goes in its advantage");
    if (loss.kl_coef != 0 && sequence.ref_logprobs.empty())
      return absl::OutOfRangeError("a loss with a kl_coef needs ref_logprobs");
    if (is_linear && !sequence.rollout_logprobs.empty())
      return BadSequence(i, "has rollout_logprobs, which a linear loss does not take");
  }
  return absl::OkStatus();
}

absl::Status CheckValueLossInputs(std::span<const Sequence> sequences, double value_clip) {
  if (std::isnan(value_clip) || value_clip <= 0)
    return absl::OutOfRangeError("a value_clip is above 0");
  const auto is_weight = [](float value) { return IsBetween(value, 0, kLargest); };
  for (size_t i = 0; i < sequences.size(); ++i) {
    if (sequences[i].returns.empty()) return BadSequence(i, "has no returns");
    if (!std::ranges::all_of(sequences[i].weights, is_weight))
      return BadSequence(i, "has a weight that is negative or not finite");
  }
  return absl::OkStatus();
}

}  // namespace rankherd
