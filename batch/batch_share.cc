#include "batch/batch_share.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "batch/batch_axes.h"
#include "common/math.h"
#include "sharding/slice.h"

namespace rankherd {
namespace {

struct ZigzagChunk {
  int segment;
  int rank;
  // The index of the chunk's first token in the whole micro-batch.
  int start;
  int length;
};

// Returns the zigzag chunks of all segments, in token order. No chunk is empty.
std::vector<ZigzagChunk> CutIntoZigzagChunks(const wire::MicroBatch& batch, int cp) {
  std::vector<ZigzagChunk> chunks;
  int start = 0;
  // If cp does not divide a segment's length, the extra tokens go to the ranks round-robin. The
  // turn carries over from one segment to the next.
  int turn = 0;
  for (int segment = 0; segment < batch.segment_lengths_size(); ++segment) {
    const int length = batch.segment_lengths(segment);
    for (int cut = 0; cut < 2 * cp; ++cut) {
      const int rank = std::min(cut, 2 * cp - 1 - cut);
      const int tokens = length / cp + ((rank - turn + cp) % cp < length % cp ? 1 : 0);
      const int size = (tokens + (cut < cp ? 0 : 1)) / 2;
      if (size == 0) continue;
      if (!chunks.empty() && chunks.back().segment == segment && chunks.back().rank == rank) {
        chunks.back().length += size;
      } else {
        chunks.push_back({segment, rank, start, size});
      }
      start += size;
    }
    turn = (turn + length) % cp;
  }
  return chunks;
}

std::vector<int> StartsOfSegments(const wire::MicroBatch& batch) {
  std::vector<int> starts(batch.segment_lengths_size());
  std::exclusive_scan(batch.segment_lengths().begin(), batch.segment_lengths().end(),
                      starts.begin(), 0);
  return starts;
}

// Returns the attention passes for this rank's chunks. `places` has each token's index among the
// concatenated tokens of all context-parallel ranks, in which this rank's tokens start at `base`.
std::vector<AttentionPass> PlanPasses(const wire::MicroBatch& batch,
                                      const std::vector<ZigzagChunk>& own_chunks,
                                      const std::vector<int64_t>& places, int64_t base) {
  const std::vector<int> starts = StartsOfSegments(batch);
  const auto add = [&](AttentionPass& pass, const std::vector<ZigzagChunk>& queries, int first_key,
                       int keys) {
    for (const ZigzagChunk& chunk : queries) {
      for (int i = 0; i < chunk.length; ++i) pass.queries.push_back(places[chunk.start + i] - base);
    }
    pass.keys.insert(pass.keys.end(), places.begin() + first_key,
                     places.begin() + first_key + keys);
    pass.query_bounds.push_back(static_cast<int32_t>(pass.queries.size()));
    pass.key_bounds.push_back(static_cast<int32_t>(pass.keys.size()));
  };

  std::vector<AttentionPass> passes(2);
  std::map<int, std::vector<ZigzagChunk>> children;
  for (const ZigzagChunk& chunk : own_chunks) {
    const int start = starts[chunk.segment];
    if (chunk.start > start) add(passes[0], {chunk}, start, chunk.start - start);
    if (const int parent = batch.segment_parents(chunk.segment); parent >= 0)
      children[parent].push_back(chunk);
  }
  for (const auto& [parent, chunks] : children)
    add(passes[1], chunks, starts[parent], batch.segment_lengths(parent));
  std::erase_if(passes, [](const AttentionPass& pass) { return pass.queries.empty(); });
  return passes;
}

// This rank has `size` tokens, the last of which may be padding that attends to itself.
AttentionPass PlanWindowedPass(const wire::MicroBatch& batch,
                               const std::vector<ZigzagChunk>& own_chunks,
                               const std::vector<int64_t>& places, int64_t base, int64_t size,
                               int64_t window) {
  const std::vector<int> starts = StartsOfSegments(batch);
  AttentionPass pass;
  const auto add_keys_before = [&](int64_t end, int64_t count) {
    pass.keys.insert(pass.keys.end(), places.begin() + end - count, places.begin() + end);
  };
  const auto end_problem = [&](int64_t queries) {
    pass.query_bounds.push_back(pass.query_bounds.back() + static_cast<int32_t>(queries));
    pass.key_bounds.push_back(static_cast<int32_t>(pass.keys.size()));
  };
  for (const ZigzagChunk& chunk : own_chunks) {
    const int64_t in_segment = std::min<int64_t>(window - 1, chunk.start - starts[chunk.segment]);
    if (const int parent = batch.segment_parents(chunk.segment); parent >= 0) {
      const int64_t length = batch.segment_lengths(parent);
      add_keys_before(starts[parent] + length, std::min(length, window - 1 - in_segment));
    }
    add_keys_before(chunk.start + chunk.length, in_segment + chunk.length);
    end_problem(chunk.length);
  }
  if (const int64_t padding = size - pass.query_bounds.back(); padding > 0) {
    for (int64_t row = size - padding; row < size; ++row) pass.keys.push_back(base + row);
    end_problem(padding);
  }
  return pass;
}

}  // namespace

int64_t LongestSequenceIn(const wire::MicroBatch& batch) {
  int64_t longest = 0;
  for (int segment = 0; segment < batch.segment_lengths_size(); ++segment) {
    const int parent = batch.segment_parents(segment);
    const int64_t before = parent < 0 ? 0 : batch.segment_lengths(parent);
    longest = std::max(longest, before + batch.segment_lengths(segment));
  }
  return longest;
}

int64_t TokensOfShare(int64_t tokens, const Mesh& mesh) {
  return RoundUp(DivideUp(tokens, mesh.cp), mesh.sp ? mesh.tp : 1);
}

BatchShare ShareOfBatch(const wire::MicroBatch& batch, const Mesh& mesh, int rank,
                        std::optional<int64_t> window) {
  const int64_t size = TokensOfShare(batch.tokens_size(), mesh);
  const int64_t base = mesh.cp_index(rank) * size;
  std::vector<int64_t> places(batch.tokens_size());
  std::vector<int64_t> filled(mesh.cp);
  std::vector<int> tokens(size, kPadding);
  std::vector<ZigzagChunk> own_chunks;
  for (const ZigzagChunk& chunk : CutIntoZigzagChunks(batch, mesh.cp)) {
    std::iota(&places[chunk.start], &places[chunk.start] + chunk.length,
              chunk.rank * size + filled[chunk.rank]);
    if (chunk.rank == mesh.cp_index(rank)) {
      std::iota(&tokens[filled[chunk.rank]], &tokens[filled[chunk.rank]] + chunk.length,
                chunk.start);
      own_chunks.push_back(chunk);
    }
    filled[chunk.rank] += chunk.length;
  }

  BatchShare share = {.batch = SelectAlong(wire::TOKEN, batch, tokens),
                      .targets = {},
                      .passes = PlanPasses(batch, own_chunks, places, base),
                      .places = places,
                      .tokens = tokens};
  share.batch.clear_routing();
  if (window && LongestSequenceIn(batch) > *window)
    share.windowed = PlanWindowedPass(batch, own_chunks, places, base, size, *window);
  for (int target = 0; target < batch.target_positions_size(); ++target) {
    const int64_t place = places[batch.target_positions(target)] - base;
    if (place < 0 || place >= size) continue;
    share.targets.push_back(target);
    share.batch.set_target_positions(target, static_cast<int32_t>(place));
  }
  share.batch = SelectAlong(wire::TARGET, share.batch,
                            share.targets.empty() ? std::vector{kPadding} : share.targets);

  share.batch.clear_segment_lengths();
  for (const ZigzagChunk& chunk : own_chunks) share.batch.add_segment_lengths(chunk.length);
  if (const int64_t padding = size - filled[mesh.cp_index(rank)]; padding > 0)
    share.batch.add_segment_lengths(static_cast<int32_t>(padding));
  const std::vector<int32_t> no_parents(share.batch.segment_lengths_size(), -1);
  share.batch.mutable_segment_parents()->Assign(no_parents.begin(), no_parents.end());
  return share;
}

}  // namespace rankherd
