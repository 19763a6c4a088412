#include "worker/rollout/kv_cache.h"

#include <cstring>

#include "worker/ops/dispatch.h"

namespace rankherd {
namespace {

// Copies `tokens`, [tokens, kv_heads, dim], into `cache`, [kv_heads, slots, dim].
void CopyToSlots(const at::Tensor& cache, const at::Tensor& slots, const at::Tensor& tokens) {
  if (CpuKernelsFor(cache) == nullptr) {
    cache.index_copy_(1, slots, tokens.transpose(0, 1));
    return;
  }
  // On the CPU, index_copy_ computes an address for each element, so copying whole rows is faster.
  const int64_t heads = cache.size(0);
  const int64_t* slot_of = slots.const_data_ptr<int64_t>();
  const TensorRows from(tokens);
  const TensorRows to(cache);
  ForEachRow(from, [&, stride = cache.size(1), size = cache.element_size()](int64_t row) {
    std::memcpy(to[row % heads * stride + slot_of[row / heads]], from[row], to.width() * size);
  });
}

}  // namespace

int64_t KvCache::BytesPerToken(const Weights& weights) {
  const ModelConfig& config = weights.layout->config;
  return config.layers * 2 * weights.layout->local.kv_heads * config.head_dim *
         weights.blocks.front().element_size();
}

// Each layer's keys and values are separate allocations, so that they fit into the blocks of memory
// that training's activations have freed.
KvCache::KvCache(const Weights& weights, int64_t pages, int64_t page_tokens) {
  const WeightLayout& layout = *weights.layout;
  const auto allocate = [&] {
    return at::empty({layout.local.kv_heads, pages + 1, page_tokens, layout.config.head_dim},
                     weights.options());
  };
  layers_.resize(layout.config.layers);
  for (Layer& layer : layers_) layer = {allocate(), allocate()};
}

void KvCache::Store(int64_t layer, const at::Tensor& slots, const at::Tensor& key,
                    const at::Tensor& value) const {
  CopyToSlots(layers_[layer].keys.flatten(1, 2), slots, key);
  CopyToSlots(layers_[layer].values.flatten(1, 2), slots, value);
}

at::Tensor KvCache::Attend(int64_t layer, const at::Tensor& query, const PageTable& table) const {
  return AttendToPages(query, layers_[layer].keys, layers_[layer].values, table);
}

}  // namespace rankherd
