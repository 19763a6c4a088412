// How the losses of an update's tokens make one number: by a weight for each token.
//
// The weights are set once, for all ranks, so the layout has no say in them.
#pragma once

#include <span>

#include "recipes/grpo/variant.h"

namespace rankherd {

// Of the responses that an update trains on.
struct UpdateSize {
  double responses = 0;
  double tokens = 0;
  // The most tokens that a response can have.
  double horizon = 0;
};

// The weight of each token of a response of that length.
using Aggregation = double(double length, const UpdateSize& update);

// The choices for grpo.loss.
std::span<const Variant<Aggregation>> Aggregations();

}  // namespace rankherd
