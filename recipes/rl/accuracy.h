// This file estimates how well a policy answers, from several responses to each of some prompts.
#pragma once

#include <span>
#include <vector>

#include "recipes/rl/step.h"

namespace rankherd {

// An Estimate is a mean over prompts, with its 95% confidence interval. What cannot be told is NaN.
struct Estimate {
  double mean = NAN;
  double low = NAN;
  double high = NAN;
};

// `values` has one figure for each prompt. If all are 0 or 1, the interval is Wilson's, and
// otherwise it is the normal one.
Estimate EstimateOf(std::span<const double> values);

// Returns the chance that `k` responses, drawn without replacement from `responses` of which
// `right` are right, include a right one. This is the unbiased estimator of Chen et al. (2021).
double PassAt(int k, int responses, int right);

// Returns the response's answer as a reward has read it, which is the first note named "pred".
const std::string* PredictionOf(const Sample& sample);

// Returns whether the most frequent prediction is right. A tie counts as the share of the tied
// predictions that are right, and a response without a prediction has no vote.
double MajorityVote(std::span<const Sample> samples, double pass_reward);

}  // namespace rankherd
