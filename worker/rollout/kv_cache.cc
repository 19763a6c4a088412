#include "worker/rollout/kv_cache.h"

#include <algorithm>
#include <array>
#include <utility>

#include "rankherd/progress.h"
#include "worker/ops/to_tensor.h"

namespace rankherd {

CachePlan KvCache::PlanFor(const Weights& weights, int64_t page_tokens, bool records_routing) {
  return {weights.layout->config, weights.layout->partition.tp, page_tokens,
          weights.blocks.front().element_size(), records_routing};
}

KvCache::KvCache(const Weights& weights, CachePlan plan, const CacheLimits& limits, bool stable)
    : plan_(std::move(plan)), page_tokens_(limits.page_tokens) {
  const std::array capacities = {limits.pages, limits.window_pages, limits.states};
  for (size_t i = 0; i < kCacheKinds.size(); ++i)
    kinds_.emplace_back(plan_.TensorsOf(kCacheKinds[i]), weights.options(), capacities[i], stable);
}

void KvCache::Reserve(const CacheSize& size) {
  const PagedTensors& states = Of(CacheKind::kState);
  const int32_t spare = states.spare();
  const std::array counts = {size.pages, size.window_pages, size.states};
  for (size_t i = 0; i < counts.size(); ++i) kinds_[i].Reserve(counts[i]);
  // The rows that pad a batch read the spare state before they write it.
  if (states.spare() != spare) Apply(std::array{Fork{std::nullopt, states.spare()}});
}

void KvCache::Free() {
  for (PagedTensors& kind : kinds_) kind.Free();
}

void KvCache::Apply(std::span<const Fork> forks) const {
  // A batch of forks reads all of its sources before it writes, which is right because no fork
  // reads what an earlier one of the same pass has written. The batches bound the temporary copy.
  constexpr size_t kForksAtOnce = 32;
  const std::vector<at::Tensor>& tensors = Of(CacheKind::kState).tensors();
  for (; !forks.empty(); forks = forks.subspan(std::min(kForksAtOnce, forks.size()))) {
    ReportProgress();
    std::vector<int64_t> from;
    std::vector<int64_t> to;
    std::vector<int64_t> zeroed;
    for (const Fork& fork : forks.first(std::min(kForksAtOnce, forks.size()))) {
      if (fork.from) from.push_back(*fork.from);
      (fork.from ? to : zeroed).push_back(fork.to);
    }
    const auto index = [&](const std::vector<int64_t>& slots) {
      return ToIndex(slots, tensors.front().device());
    };
    const std::array indices = {index(from), index(to), index(zeroed)};
    for (const at::Tensor& tensor : tensors) {
      if (!to.empty()) tensor.index_copy_(1, indices[1], tensor.index_select(1, indices[0]));
      if (!zeroed.empty()) tensor.index_fill_(1, indices[2], 0);
    }
  }
}

std::vector<int64_t> KvCache::SlotsOf(const BlockTable& table) const {
  std::vector<int64_t> slots;
  for (const auto& [page, tokens] : table) {
    for (int64_t token = 0; token < tokens; ++token) slots.push_back(page * page_tokens_ + token);
  }
  return slots;
}

CachedLayer KvCache::Layer(int64_t layer) const {
  const auto [kind, first] = plan_.PlaceOf(layer);
  const std::vector<at::Tensor>& tensors = Of(kind).tensors();
  return {tensors[first].flatten(1, 2), tensors[first + 1].flatten(1, 2)};
}

CachedState KvCache::State(int64_t layer, const GatedDeltaSpec& spec) const {
  const auto [kind, first] = plan_.PlaceOf(layer);
  const std::vector<at::Tensor>& tensors = Of(kind).tensors();
  return {tensors[first][0].unflatten(2, {-1, spec.head_width()}), tensors[first + 1]};
}

std::string KvCache::RoutingOf(const BlockTable& table, int64_t first, int64_t end) const {
  const std::vector<int64_t> slots = SlotsOf(table);
  const at::Tensor all = Routing();
  const at::Tensor own =
      all.index_select(0, ToIndex(std::span(slots).subspan(first, end - first), all.device()))
          .cpu();
  return {static_cast<const char*>(own.const_data_ptr()), own.nbytes()};
}

}  // namespace rankherd
