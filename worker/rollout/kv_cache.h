// The keys and values of the sequences under way, in pages. batch/decode_scheduler.h hands those
// out.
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

  // It has one page more, for rows that are only padding.
  KvCache(const Weights& weights, int64_t pages, int64_t page_tokens);

  int64_t page_tokens() const { return layers_.front().keys.size(2); }
  int32_t spare_page() const { return static_cast<int32_t>(layers_.front().keys.size(1)) - 1; }

  int64_t SlotOf(const DecodeScheduler::Held& held, int64_t token) const {
    return held.pages[token / page_tokens()] * page_tokens() + token % page_tokens();
  }

  // slots: [tokens]; key, value: [tokens, kv_heads, dim]
  void Store(int64_t layer, const at::Tensor& slots, const at::Tensor& key,
             const at::Tensor& value) const;

  at::Tensor Attend(int64_t layer, const at::Tensor& query, const PageTable& table) const;

 private:
  // Both are [kv_heads, pages, page tokens, dim].
  struct Layer {
    at::Tensor keys;
    at::Tensor values;
  };

  std::vector<Layer> layers_;
};

}  // namespace rankherd
