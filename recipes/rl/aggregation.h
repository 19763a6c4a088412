// This file defines the loss aggregation modes, which reduce the per-token losses of an update to
// one number by giving each token a weight.
//
// The driver computes the weights once for all ranks, so they do not depend on the parallel layout.
#pragma once

#include <span>

#include "recipes/rl/variant.h"

namespace rankherd {

// The number of responses that have a loss in one update, and their total number of tokens.
struct UpdateSize {
  double responses = 0;
  double tokens = 0;
  // The most tokens that a response can have.
  double horizon = 0;
};

// An Aggregation returns the loss weight of each token of a response that has `length` tokens.
using Aggregation = double(double length, const UpdateSize& update);

// Returns the loss aggregation modes that the job key grpo.loss can select.
std::span<const Variant<Aggregation>> Aggregations();

}  // namespace rankherd
