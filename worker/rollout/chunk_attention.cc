#include "worker/rollout/chunk_attention.h"

#include "worker/memory/device.h"
#include "worker/ops/rows.h"

namespace rankherd {

namespace {

AttentionKernel KernelWithin(const std::vector<ChunkAttention::Chunk>& chunks, at::Device device) {
  std::vector<int32_t> bounds = {0};
  for (const ChunkAttention::Chunk& chunk : chunks)
    bounds.push_back(bounds.back() + static_cast<int32_t>(chunk.tokens));
  return {bounds, bounds, /*causal=*/true, device};
}

}  // namespace

ChunkAttention::ChunkAttention(const std::vector<Chunk>& chunks, at::Device device)
    : within_chunks_(KernelWithin(chunks, device)) {
  std::vector<int32_t> query_bounds = {0};
  std::vector<int32_t> key_bounds = {0};
  std::vector<int64_t> queries;
  std::vector<int64_t> slots;
  int64_t end = 0;
  for (const auto& [tokens, context] : chunks) {
    end += tokens;
    if (context.empty()) continue;
    for (int64_t token = end - tokens; token < end; ++token) queries.push_back(token);
    slots.insert(slots.end(), context.begin(), context.end());
    query_bounds.push_back(static_cast<int32_t>(queries.size()));
    key_bounds.push_back(static_cast<int32_t>(slots.size()));
  }
  if (queries.empty()) return;
  over_contexts_.emplace(query_bounds, key_bounds, /*causal=*/false, device);
  queries_ = ToIndex(queries, device);
  slots_ = ToIndex(slots, device);
}

at::Tensor ChunkAttention::operator()(const CachedLayer& cache,
                                      const AttentionInputs& inputs) const {
  const AttentionOutput attended = within_chunks_.Forward(inputs);
  if (!over_contexts_) return attended.output;
  const std::vector<at::Tensor> own = GatherRows({{inputs.query, queries_},
                                                  {cache.keys.transpose(0, 1), slots_},
                                                  {cache.values.transpose(0, 1), slots_}});
  MergeAttention(attended, queries_, over_contexts_->Forward({own[0], own[1], own[2]}));
  return attended.output;
}

}  // namespace rankherd
