// Divides a step's samples among ranks and packs them into micro-batches, once, for all ranks.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "rankherd/samples.h"
#include "rankherd/wire/batch.pb.h"

namespace rankherd {

struct RankPlan {
  std::vector<wire::MicroBatch> micro_batches;
  // This rank's samples, as indices. Their responses are its targets, in this order; fillers' come
  // last.
  std::vector<int> samples;
  // Of its images, by their numbers. They lie in the samples.
  std::map<int, std::string_view> pixels;
};

// `ranks` is the data-parallel size. Each gets about the same count of tokens, spread evenly over
// the same count of micro-batches, at least one. A micro-batch exceeds `token_budget` only to hold
// a single sample. There are up to `wanted_count` even where fewer would do. No prompt or response
// is empty.
std::vector<RankPlan> PlanBatches(std::span<const SampleView> samples, int ranks,
                                  int64_t token_budget, int wanted_count = 1);

// Takes one value for each of a rank's targets, and stores them in `by_sample`.
absl::Status UnpackTargets(const RankPlan& plan, std::span<const float> values,
                           std::span<const SampleView> samples,
                           std::vector<std::vector<float>>& by_sample);

// Starts a segment, and returns its index. Its positions continue those of its parent.
int AddSegment(wire::MicroBatch& batch, std::span<const int32_t> tokens, int parent = -1);

// Whether each field has the size that its declared axes give it, and each index is in range.
// Positions have one coordinate, or as many as the model knows.
absl::Status CheckMicroBatch(const wire::MicroBatch& batch, int64_t vocab_size,
                             int coordinates = 1);

}  // namespace rankherd
