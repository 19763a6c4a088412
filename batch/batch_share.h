// One rank's share of a micro-batch under context parallelism, and what its tokens attend to.
//
// Each segment is cut into 2 * cp runs, and rank r takes the r-th from the start and the r-th from
// the end. So ranks get the same count of tokens, and nearly the same causal work. This is the only
// place where a batch is padded, and it pads for context and sequence parallelism at once.
#pragma once

#include <cstdint>
#include <vector>

#include "rankherd/wire/batch.pb.h"
#include "sharding/mesh.h"

namespace rankherd {

// Independent attention problems, laid end to end. No query is in two of them.
struct AttentionPass {
  // Places among this rank's tokens.
  std::vector<int64_t> queries;
  // Places among the tokens of all context ranks, which follow each other by rank.
  std::vector<int64_t> keys;
  // Problem i has queries [query_bounds[i], query_bounds[i + 1]), and likewise keys.
  std::vector<int32_t> query_bounds = {0};
  std::vector<int32_t> key_bounds = {0};
};

struct BatchShare {
  // This rank's tokens and their targets, followed by padding with a weight of 0. All ranks have
  // the same count of tokens, and each has a target. Its segments are the runs, with no parents.
  wire::MicroBatch batch;
  // For each target but the padding, its index in the whole micro-batch.
  std::vector<int> targets;
  // A token attends causally to its own run, and in full to these keys: the start of its segment,
  // and its segment's parent. No pass is empty.
  std::vector<AttentionPass> passes;
};

// `batch` has passed CheckMicroBatch().
BatchShare ShareOfBatch(const wire::MicroBatch& batch, const Mesh& mesh, int rank);

// The count of tokens in each share.
int64_t TokensOfShare(int64_t tokens, const Mesh& mesh);

}  // namespace rankherd
