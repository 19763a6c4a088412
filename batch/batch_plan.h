// This file splits a step's samples among data-parallel ranks and packs them into micro-batches.
// The plan is computed once, for all ranks.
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
  // The indices of this rank's samples. The rank's targets are the response tokens of these
  // samples, in this order, followed by the targets of any filler micro-batches.
  std::vector<int> samples;
  // The bytes of this rank's images, by image number. The views point into the samples.
  std::map<int, std::string_view> pixels;
};

// Returns a plan for each of `ranks` data-parallel ranks. Each rank gets about the same number of
// tokens, spread evenly over the same number of micro-batches, which is at least one. A micro-batch
// exceeds `token_budget` only if it holds a single sample. The samples are split into up to
// `wanted_count` micro-batches even if fewer would fit, which keeps a pipeline busy. No prompt or
// response may be empty.
std::vector<RankPlan> PlanBatches(std::span<const SampleView> samples, int ranks,
                                  int64_t token_budget, int wanted_count = 1);

// Splits `values`, which has one value for each of a rank's targets, into the entries of
// `by_sample`. Returns DATA_LOSS if there are too few values.
absl::Status UnpackTargets(const RankPlan& plan, std::span<const float> values,
                           std::span<const SampleView> samples,
                           std::vector<std::vector<float>>& by_sample);

// Appends `tokens` to `batch` as a new segment, and returns the segment's index. Its positions
// continue from the end of the segment `parent`, or start at 0 if `parent` is -1.
int AddSegment(wire::MicroBatch& batch, std::span<const int32_t> tokens, int parent = -1);

// Returns OUT_OF_RANGE unless each field has the size that its declared axes imply, and each token
// and index is in range. A position must have one coordinate, or the model's `coordinates`
// (M-RoPE).
absl::Status CheckMicroBatch(const wire::MicroBatch& batch, int64_t vocab_size,
                             int coordinates = 1);

}  // namespace rankherd
