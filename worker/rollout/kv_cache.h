// KvCache stores keys and values in pages. batch/page_pool.h assigns the pages to sequences.
#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "batch/page_pool.h"
#include "worker/memory/stable_buffer.h"
#include "worker/memory/weights.h"
#include "worker/ops/heads.h"

namespace rankherd {

// A slot is the place of one token: its page times the page's size, plus its offset in the page.
class KvCache {
 public:
  static int64_t BytesPerToken(const Weights& weights);

  // Creates a cache that has no memory yet, and may grow to `capacity` pages. If `stable` is set, a
  // cache on a GPU comes back from Free() with the same addresses and size, as CUDA graphs need.
  KvCache(const Weights& weights, int64_t capacity, int64_t page_tokens, bool stable);

  // Grows the cache to at least `pages` pages, and keeps its contents.
  void Reserve(int64_t pages);
  void Free();

  // Returns an extra page, for the rows that only pad a batch to write to.
  int32_t spare_page() const { return static_cast<int32_t>(pages_); }
  // Returns each layer's keys and values, as [kv_heads, pages + 1, page tokens, dim].
  const std::vector<at::Tensor>& tensors() const { return tensors_; }

  int64_t LastSlotOf(const PageRun& run) const { return run.page * page_tokens_ + run.tokens - 1; }
  std::vector<int64_t> SlotsOf(const BlockTable& table) const;

  int64_t page_tokens() const { return page_tokens_; }
  CachedLayer Layer(int64_t layer) const {
    return {tensors_[2 * layer].flatten(1, 2), tensors_[2 * layer + 1].flatten(1, 2)};
  }

 private:
  const Weights& weights_;
  const int64_t capacity_;
  const int64_t page_tokens_;
  int64_t pages_ = 0;
  // The size that a stable cache had before Free().
  int64_t former_pages_ = 0;
  // The memory of each tensor if the cache is stable, and otherwise empty.
  std::deque<StableBuffer> buffers_;
  std::vector<at::Tensor> tensors_;
};

}  // namespace rankherd
