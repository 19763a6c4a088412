#include "worker/rollout/kv_cache.h"

#include <algorithm>

#include "worker/model/device.h"

namespace rankherd {

int64_t KvCache::BytesPerToken(const Weights& weights) {
  const ModelConfig& config = weights.layout->config;
  return config.layers * 2 * weights.layout->local.kv_heads * config.head_dim *
         weights.blocks.front().element_size();
}

KvCache::KvCache(const Weights& weights, const std::vector<int64_t>& prompt_lengths,
                 int64_t new_tokens)
    : prompt_columns_(std::ranges::max(prompt_lengths)), columns_(prompt_columns_) {
  const ModelConfig& config = weights.layout->config;
  const int64_t capacity = prompt_columns_ + new_tokens;
  storage_ = at::empty({config.layers, 2, std::ssize(prompt_lengths), capacity,
                        weights.layout->local.kv_heads, config.head_dim},
                       weights.options());
  // Masked columns are still multiplied, and leftover memory may hold NaNs.
  storage_.narrow(3, 0, prompt_columns_).zero_();
  const at::Tensor lengths = ToIndex(prompt_lengths, storage_.device()).view({-1, 1, 1, 1});
  visible_ = at::arange(capacity, lengths.options()) + lengths >= prompt_columns_;
}

void KvCache::StorePrompts(int64_t layer, const at::Tensor& places, const at::Tensor& key,
                           const at::Tensor& value) {
  storage_[layer][0].flatten(0, 1).index_copy_(0, places, key);
  storage_[layer][1].flatten(0, 1).index_copy_(0, places, value);
}

at::Tensor KvCache::Attend(int64_t layer, const at::Tensor& query, const at::Tensor& key,
                           const at::Tensor& value) {
  const int64_t rows = query.size(0);
  const at::Tensor held = storage_[layer].narrow(1, 0, rows).narrow(2, 0, columns_);
  held[0].select(1, columns_ - 1).copy_(key);
  held[1].select(1, columns_ - 1).copy_(value);
  // The query heads that share a KV head pose as its sequence of queries, so the cache is read in
  // place.
  const at::Tensor grouped = query.reshape({rows, key.size(1), -1, key.size(2)});
  return at::scaled_dot_product_attention(grouped, held[0].transpose(1, 2), held[1].transpose(1, 2),
                                          visible_.narrow(0, 0, rows).narrow(3, 0, columns_))
      .reshape(query.sizes());
}

void KvCache::MoveRow(int64_t from, int64_t to) {
  const at::Tensor held = storage_.narrow(3, 0, columns_);
  held.select(2, to).copy_(held.select(2, from));
  visible_[to].copy_(visible_[from]);
}

}  // namespace rankherd
