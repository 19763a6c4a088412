#include "worker/rollout/kv_cache.h"

#include <algorithm>
#include <array>

#include "rankherd/progress.h"
#include "worker/memory/device.h"

namespace rankherd {

int64_t KvCache::BytesPerToken(const Weights& weights) {
  const ModelConfig& config = weights.layout->config;
  return config.layers * 2 * weights.layout->local.kv_heads * config.head_dim *
         weights.blocks.front().element_size();
}

KvCache::KvCache(const Weights& weights, int64_t capacity, int64_t page_tokens, bool stable)
    : weights_(weights),
      capacity_(capacity),
      page_tokens_(page_tokens),
      tensors_(2 * weights.layout->config.layers) {
  const at::Device device = weights.options().device();
  if (!stable || !device.is_cuda()) return;
  const int64_t bytes =
      (capacity + 1) * page_tokens * BytesPerToken(weights) / std::ssize(tensors_);
  while (buffers_.size() < tensors_.size()) buffers_.emplace_back(device, bytes);
}

// Each layer's keys and values are separate allocations, so that they fit into the blocks of memory
// that training's activations have freed, and so that growing copies one of them at a time.
void KvCache::Reserve(int64_t pages) {
  if (pages <= pages_) return;
  const bool stable = !buffers_.empty();
  // A stable cache takes a margin, because each new size makes the graphs be captured again.
  if (stable) pages = pages <= former_pages_ ? former_pages_ : pages + pages / 8;
  pages = std::min(capacity_, std::max(pages, pages_ + pages_ / 4));
  if (stable) ReleaseFreedMemory(weights_.options().device());

  const WeightLayout& layout = *weights_.layout;
  const std::array sizes = {layout.local.kv_heads, pages + 1, page_tokens_, layout.config.head_dim};
  for (size_t i = 0; i < tensors_.size(); ++i) {
    at::Tensor old = pages_ > 0 ? tensors_[i].narrow(1, 0, pages_) : at::Tensor();
    if (stable && old.defined()) old = old.clone();
    tensors_[i] = stable ? buffers_[i].Allocate(sizes, weights_.blocks.front().scalar_type())
                         : at::empty(sizes, weights_.options());
    if (old.defined()) tensors_[i].narrow(1, 0, pages_).copy_(old);
    ReportProgress();
  }
  former_pages_ = pages_ = pages;
}

void KvCache::Free() {
  for (at::Tensor& tensor : tensors_) tensor.reset();
  for (StableBuffer& buffer : buffers_) buffer.Free();
  pages_ = 0;
}

std::vector<int64_t> KvCache::SlotsOf(const BlockTable& table) const {
  std::vector<int64_t> slots;
  for (const auto& [page, tokens] : table) {
    for (int64_t token = 0; token < tokens; ++token) slots.push_back(page * page_tokens_ + token);
  }
  return slots;
}

}  // namespace rankherd
