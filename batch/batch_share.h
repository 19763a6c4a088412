// This file computes one rank's share of a micro-batch under context parallelism, and the keys that
// its tokens attend to.
//
// The split is zigzag: each segment is cut into 2 * cp chunks, and rank r takes the r-th chunk from
// the start and the r-th from the end. Ranks thus get the same number of tokens, and nearly the
// same causal attention work. This is the only place where a batch is padded, and it pads for
// context parallelism and sequence parallelism at once.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "rankherd/wire/batch.pb.h"
#include "sharding/mesh.h"

namespace rankherd {

// An AttentionPass is one variable-length attention call: independent attention problems, laid end
// to end. No query belongs to two problems of a pass.
struct AttentionPass {
  // The indices of the queries among this rank's tokens.
  std::vector<int64_t> queries;
  // The indices of the keys among the tokens of all context-parallel ranks, concatenated by rank.
  std::vector<int64_t> keys;
  // Problem i has the queries [query_bounds[i], query_bounds[i + 1]), and likewise for keys. These
  // are FlashAttention's cu_seqlens_q and cu_seqlens_k.
  std::vector<int32_t> query_bounds = {0};
  std::vector<int32_t> key_bounds = {0};
};

struct BatchShare {
  // This rank's tokens, followed by padding, and their targets. All ranks have the same number of
  // tokens. A rank without targets gets one padding target with a weight of 0. The segments are
  // this rank's chunks and any padding, and they have no parents.
  wire::MicroBatch batch;
  // The index in the whole micro-batch of each of this rank's targets. Padding is not listed.
  std::vector<int> targets;
  // A token attends causally within its own chunk. These passes cover its other keys, which need no
  // mask: the earlier chunks of its segment, and its segment's parent (the shared prompt). No pass
  // is empty.
  std::vector<AttentionPass> passes;
  // If a sequence is longer than the sliding window, this one pass is all of a windowed layer's
  // attention. Each chunk is a problem, whose keys are the tokens before it that its window
  // reaches, and then its own. The pass has all queries in their order, and so lists none.
  std::optional<AttentionPass> windowed = {};
  // The index of each of the whole micro-batch's tokens among the tokens of all context-parallel
  // ranks, concatenated by rank.
  std::vector<int64_t> places = {};
  // The index in the whole micro-batch of each of this rank's tokens, or -1 for padding.
  std::vector<int> tokens = {};
};

// Returns `rank`'s share of `batch`, which must have passed CheckMicroBatch().
BatchShare ShareOfBatch(const wire::MicroBatch& batch, const Mesh& mesh, int rank,
                        std::optional<int64_t> window = {});

// Returns the length of the longest segment of `batch`, together with its parent.
int64_t LongestSequenceIn(const wire::MicroBatch& batch);

// Returns the number of tokens, with padding, in each rank's share of a batch of `tokens` tokens.
int64_t TokensOfShare(int64_t tokens, const Mesh& mesh);

}  // namespace rankherd
