// This file splits a step's sequences among data-parallel ranks and packs them into micro-batches.
// The plan is computed once, for all ranks.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "batch/routing.h"
#include "rankherd/sequence.h"
#include "rankherd/wire/batch.pb.h"

namespace rankherd {

struct RankPlan {
  // A Place is a token of a sequence, as an index into the sequences and one into its `tokens`.
  struct Place {
    int sequence;
    int token;
  };

  std::vector<wire::MicroBatch> micro_batches;
  // The place of each of this rank's targets. The targets of any filler micro-batches follow these.
  std::vector<Place> targets;
  // The bytes of this rank's images, by image number.
  std::map<int, std::shared_ptr<const std::string>> pixels;
};

// A Replay has the routing of each of a batch's sequences, or of none. A prefix that several
// sequences share gets that of the first.
struct Replay {
  int64_t token_bytes = 0;
  std::span<const SequenceRouting> sequences = {};
};

// Returns a plan for each of `ranks` data-parallel ranks. Each rank gets about the same number of
// tokens, spread evenly over the same number of micro-batches, which is at least one. A micro-batch
// exceeds `token_budget` only if it holds a single sequence. The sequences are split into up to
// `wanted_count` micro-batches even if fewer would fit, which keeps a pipeline busy. Tokens that no
// target depends on are left out.
std::vector<RankPlan> PlanBatches(std::span<const Sequence> sequences, int ranks,
                                  int64_t token_budget, int wanted_count = 1,
                                  const Replay& replay = {});

// Returns the most tokens that consecutive sequences with one prefix take in a micro-batch.
int64_t TokensOfLargestGroup(std::span<const Sequence> sequences);

// Copies `values`, which has one value for each of a rank's targets, to the targets' places in
// `by_sequence`. Returns DATA_LOSS if there are too few values.
absl::Status UnpackTargets(const RankPlan& plan, std::span<const float> values,
                           std::vector<std::vector<float>>& by_sequence);

// Appends `tokens` to `batch` as a new segment, and returns the segment's index. Its positions
// continue from the end of the segment `parent`, or start at 0 if `parent` is -1.
int AddSegment(wire::MicroBatch& batch, std::span<const int32_t> tokens, int parent = -1);

// Returns OUT_OF_RANGE unless each field has the size that its declared axes imply, and each token
// and index is in range. A position must have one coordinate, or the model's `coordinates`
// (M-RoPE).
absl::Status CheckMicroBatch(const wire::MicroBatch& batch, int64_t vocab_size,
                             int coordinates = 1);

}  // namespace rankherd
