// KvCache stores the keys and values of running sequences in pages. The scheduler in
// batch/decode_scheduler.h assigns the pages to sequences.
#pragma once

#include <cstdint>
#include <vector>

#include "batch/decode_scheduler.h"
#include "worker/memory/weights.h"
#include "worker/ops/paged_attention.h"

namespace rankherd {

class KvCache {
 public:
  static int64_t BytesPerToken(const Weights& weights);

  // Allocates `pages` pages, and one spare page for the rows that only pad a batch to write to.
  KvCache(const Weights& weights, int64_t pages, int64_t page_tokens);

  int64_t page_tokens() const { return layers_.front().keys.size(2); }
  int32_t spare_page() const { return static_cast<int32_t>(layers_.front().keys.size(1)) - 1; }

  int64_t SlotOf(const DecodeScheduler::CachedTokens& held, int64_t token) const {
    return held.pages[token / page_tokens()] * page_tokens() + token % page_tokens();
  }

  // Writes each token's key and value to its slot.
  // slots: [tokens]; key, value: [tokens, kv_heads, dim]
  void Store(int64_t layer, const at::Tensor& slots, const at::Tensor& key,
             const at::Tensor& value) const;

  at::Tensor Attend(int64_t layer, const at::Tensor& query, const PageTable& table) const;

 private:
  // The keys and the values of a layer are each [kv_heads, pages, page tokens, dim].
  struct Layer {
    at::Tensor keys;
    at::Tensor values;
  };

  std::vector<Layer> layers_;
};

}  // namespace rankherd
