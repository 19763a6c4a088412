#include "batch/batch_share.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "batch/batch_axes.h"
#include "common/math.h"
#include "sharding/slice.h"

namespace rankherd {
namespace {

struct TokenRun {
  int segment;
  int rank;
  // Among the micro-batch's tokens.
  int start;
  int length;
};

// In the order of their tokens. None is empty.
std::vector<TokenRun> CutIntoRuns(const wire::MicroBatch& batch, int cp) {
  std::vector<TokenRun> runs;
  int start = 0;
  // Tokens that are left over go to the ranks in turn, across segments.
  int turn = 0;
  for (int segment = 0; segment < batch.segment_lengths_size(); ++segment) {
    const int length = batch.segment_lengths(segment);
    for (int cut = 0; cut < 2 * cp; ++cut) {
      const int rank = std::min(cut, 2 * cp - 1 - cut);
      const int tokens = length / cp + ((rank - turn + cp) % cp < length % cp ? 1 : 0);
      const int size = (tokens + (cut < cp ? 0 : 1)) / 2;
      if (size == 0) continue;
      if (!runs.empty() && runs.back().segment == segment && runs.back().rank == rank) {
        runs.back().length += size;
      } else {
        runs.push_back({segment, rank, start, size});
      }
      start += size;
    }
    turn = (turn + length) % cp;
  }
  return runs;
}

// `places` has each token's place among those of all ranks, of which this rank's start at `base`.
std::vector<AttentionPass> PlanPasses(const wire::MicroBatch& batch,
                                      const std::vector<TokenRun>& own_runs,
                                      const std::vector<int64_t>& places, int64_t base) {
  std::vector<int> starts(batch.segment_lengths_size());
  std::exclusive_scan(batch.segment_lengths().begin(), batch.segment_lengths().end(),
                      starts.begin(), 0);
  const auto add = [&](AttentionPass& pass, const std::vector<TokenRun>& queries, int first_key,
                       int keys) {
    for (const TokenRun& run : queries) {
      for (int i = 0; i < run.length; ++i) pass.queries.push_back(places[run.start + i] - base);
    }
    pass.keys.insert(pass.keys.end(), places.begin() + first_key,
                     places.begin() + first_key + keys);
    pass.query_bounds.push_back(static_cast<int32_t>(pass.queries.size()));
    pass.key_bounds.push_back(static_cast<int32_t>(pass.keys.size()));
  };

  std::vector<AttentionPass> passes(2);
  std::map<int, std::vector<TokenRun>> children;
  for (const TokenRun& run : own_runs) {
    const int start = starts[run.segment];
    if (run.start > start) add(passes[0], {run}, start, run.start - start);
    if (const int parent = batch.segment_parents(run.segment); parent >= 0)
      children[parent].push_back(run);
  }
  for (const auto& [parent, runs] : children)
    add(passes[1], runs, starts[parent], batch.segment_lengths(parent));
  std::erase_if(passes, [](const AttentionPass& pass) { return pass.queries.empty(); });
  return passes;
}

}  // namespace

int64_t TokensOfShare(int64_t tokens, const Mesh& mesh) {
  return RoundUp(DivideUp(tokens, mesh.cp), mesh.sp ? mesh.tp : 1);
}

BatchShare ShareOfBatch(const wire::MicroBatch& batch, const Mesh& mesh, int rank) {
  const int64_t size = TokensOfShare(batch.tokens_size(), mesh);
  const int64_t base = mesh.cp_index(rank) * size;
  std::vector<int64_t> places(batch.tokens_size());
  std::vector<int64_t> filled(mesh.cp);
  std::vector<int> tokens(size, kPadding);
  std::vector<TokenRun> own_runs;
  for (const TokenRun& run : CutIntoRuns(batch, mesh.cp)) {
    std::iota(&places[run.start], &places[run.start] + run.length,
              run.rank * size + filled[run.rank]);
    if (run.rank == mesh.cp_index(rank)) {
      std::iota(&tokens[filled[run.rank]], &tokens[filled[run.rank]] + run.length, run.start);
      own_runs.push_back(run);
    }
    filled[run.rank] += run.length;
  }

  BatchShare share = {.batch = SelectAlong(wire::TOKEN, batch, tokens),
                      .targets = {},
                      .passes = PlanPasses(batch, own_runs, places, base)};
  for (int target = 0; target < batch.target_positions_size(); ++target) {
    const int64_t place = places[batch.target_positions(target)] - base;
    if (place < 0 || place >= size) continue;
    share.targets.push_back(target);
    share.batch.set_target_positions(target, static_cast<int32_t>(place));
  }
  share.batch = SelectAlong(wire::TARGET, share.batch,
                            share.targets.empty() ? std::vector{kPadding} : share.targets);

  share.batch.clear_segment_lengths();
  for (const TokenRun& run : own_runs) share.batch.add_segment_lengths(run.length);
  if (const int64_t padding = size - filled[mesh.cp_index(rank)]; padding > 0)
    share.batch.add_segment_lengths(static_cast<int32_t>(padding));
  const std::vector<int32_t> no_parents(share.batch.segment_lengths_size(), -1);
  share.batch.mutable_segment_parents()->Assign(no_parents.begin(), no_parents.end());
  return share;
}

}  // namespace rankherd
