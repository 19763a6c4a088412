// This file plans the chunked recurrence of a gated delta net over packed segments.
//
// Each segment is cut into chunks, and its last chunk is padded. Work within a chunk is done for
// all chunks at once. Only the states are passed on in steps: step t takes the t-th chunk of every
// segment that has one. The segments without a parent form a first wave of steps. A second wave has
// the others, each of which starts from its parent's final state.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace rankherd {

struct ScanSegment {
  int64_t length;
  // The index of an earlier segment that has no parent itself, or -1.
  int parent = -1;
};

// The scan's input has some number of rows for the tokens. After those, it has `history` rows for
// each segment without a parent, which stand for the tokens before that segment.
struct ScanPlan {
  struct Wave {
    // The segments of a wave are sorted by falling length. This lists the initial state of each:
    // its index among the segments without a parent, or its parent's index in the first wave.
    std::vector<int64_t> sources;
    // The number of chunks in each step. Those are the chunks of the wave's first segments.
    std::vector<int64_t> steps;
  };

  int64_t chunk_tokens;
  int64_t history;
  std::vector<Wave> waves = {};
  // The chunks come in the order of the steps. Each lists the rows of the `history` tokens before
  // it, and then those of its own tokens. Padding has any valid row.
  std::vector<int64_t> rows = {};
  // A place in a chunk has 1 here if it holds a token, and 0 if it holds padding.
  std::vector<float> is_token = {};
  // This maps each token's row to its place among those of all chunks. An unused row has 0.
  std::vector<int64_t> places = {};
  // This lists the last `history` rows of each segment of the first wave, in that wave's order. A
  // shorter segment's list starts with rows from before it.
  std::vector<int64_t> last_rows = {};
};

// The tokens of `segments` are numbered consecutively, and `token_rows` gives the row of each, out
// of `rows`. No segment may be empty.
ScanPlan PlanScan(std::span<const ScanSegment> segments, std::span<const int64_t> token_rows,
                  int64_t rows, int64_t chunk_tokens, int64_t history);

}  // namespace rankherd
