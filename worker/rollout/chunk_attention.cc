#include "worker/rollout/chunk_attention.h"

#include <algorithm>
#include <span>

#include "worker/ops/rows.h"
#include "worker/ops/to_tensor.h"

namespace rankherd {

namespace {

AttentionKernel KernelWithin(const std::vector<ChunkAttention::Chunk>& chunks, at::Device device) {
  std::vector<int32_t> bounds = {0};
  for (const ChunkAttention::Chunk& chunk : chunks)
    bounds.push_back(bounds.back() + static_cast<int32_t>(chunk.tokens));
  return {bounds, bounds, /*causal=*/true, device};
}

}  // namespace

ChunkAttention::ChunkAttention(const std::vector<Chunk>& chunks, std::optional<int64_t> window,
                               at::Device device) {
  if (!window) within_chunks_.emplace(KernelWithin(chunks, device));
  std::vector<int32_t> query_bounds = {0};
  std::vector<int32_t> key_bounds = {0};
  std::vector<int64_t> queries;
  std::vector<int64_t> slots;
  int64_t end = 0;
  for (const auto& [tokens, all] : chunks) {
    end += tokens;
    const std::span context =
        window ? std::span(all).last(std::min(std::ssize(all), tokens + *window - 1))
               : std::span(all).first(all.size() - tokens);
    if (context.empty()) continue;
    for (int64_t token = end - tokens; token < end; ++token) queries.push_back(token);
    slots.insert(slots.end(), context.begin(), context.end());
    query_bounds.push_back(static_cast<int32_t>(queries.size()));
    key_bounds.push_back(static_cast<int32_t>(slots.size()));
  }
  if (queries.empty()) return;
  over_cache_.emplace(query_bounds, key_bounds, /*causal=*/window.has_value(), device, window);
  queries_ = ToIndex(queries, device);
  slots_ = ToIndex(slots, device);
}

at::Tensor ChunkAttention::operator()(const CachedLayer& cache,
                                      const AttentionInputs& inputs) const {
  AttentionOutput attended;
  if (within_chunks_) attended = within_chunks_->Forward(inputs);
  if (!over_cache_) return attended.output;
  const std::vector<at::Tensor> own = GatherRows({{inputs.query, queries_},
                                                  {cache.keys.transpose(0, 1), slots_},
                                                  {cache.values.transpose(0, 1), slots_}});
  const AttentionOutput more = over_cache_->Forward({own[0], own[1], own[2]});
  if (!within_chunks_) return more.output;
  MergeAttention(attended, queries_, more);
  return attended.output;
}

}  // namespace rankherd
