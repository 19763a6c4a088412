// KvCache stores what generation keeps of earlier tokens: pages of keys and values, and the states
// of recurrent layers. batch/decode_scheduler.h assigns those to sequences.
#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <string>
#include <vector>

#include "batch/recurrent_states.h"
#include "models/cache_plan.h"
#include "worker/memory/weights.h"
#include "worker/ops/delta_inputs.h"
#include "worker/ops/heads.h"
#include "worker/rollout/paged_tensors.h"

namespace rankherd {

// A token's slot is its page times the page's size, plus its offset in the page.
class KvCache {
 public:
  static CachePlan PlanFor(const Weights& weights, int64_t page_tokens,
                           bool records_routing = false);

  // Creates a cache that has no memory yet. See PagedTensors for `stable`.
  KvCache(const Weights& weights, CachePlan plan, const CacheLimits& limits, bool stable);

  void Reserve(const CacheSize& size);
  void Free();
  // Fills the slots of recurrent states that a pass is about to use.
  void Apply(std::span<const Fork> forks) const;

  const CachePlan& plan() const { return plan_; }
  int64_t page_tokens() const { return page_tokens_; }
  const PagedTensors& Of(CacheKind kind) const { return kinds_[static_cast<size_t>(kind)]; }
  bool Has(CacheKind kind) const { return !plan_.TensorsOf(kind).empty(); }

  int64_t LastSlotOf(const PageRun& run) const { return run.page * page_tokens_ + run.tokens - 1; }
  std::vector<int64_t> SlotsOf(const BlockTable& table) const;
  // Returns the slot for the keys and values that are to be discarded.
  int64_t SpareSlot(CacheKind kind) const { return LastSlotOf({Of(kind).spare(), 1}); }

  CachedLayer Layer(int64_t layer) const;
  CachedState State(int64_t layer, const GatedDeltaSpec& spec) const;
  // These two need a plan that records routing. The first returns the record of each slot, as
  // [slots, choices]. The second waits for the device, and copies out those of some of a table's
  // tokens.
  at::Tensor Routing() const { return Of(CacheKind::kFull).tensors().back().flatten(0, 2); }
  std::string RoutingOf(const BlockTable& table, int64_t first, int64_t end) const;

 private:
  const CachePlan plan_;
  const int64_t page_tokens_;
  std::deque<PagedTensors> kinds_;
};

}  // namespace rankherd
