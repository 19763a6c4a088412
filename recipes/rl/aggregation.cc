#include "recipes/rl/aggregation.h"

#include <array>

namespace rankherd {
namespace {

double TokenMean(double /*length*/, const UpdateSize& update) { return 1 / update.tokens; }

double MeanOfTokenMeans(double length, const UpdateSize& update) {
  return 1 / (length * update.responses);
}

double MeanOfNormalizedSums(double /*length*/, const UpdateSize& update) {
  return 1 / (update.horizon * update.responses);
}

constexpr auto kAggregations =
    std::to_array<Variant<Aggregation>>({{"token-mean", TokenMean},
                                         {"seq-mean-token-mean", MeanOfTokenMeans},
                                         {"seq-mean-token-sum-norm", MeanOfNormalizedSums}});

}  // namespace

std::span<const Variant<Aggregation>> Aggregations() { return kAggregations; }

}  // namespace rankherd
