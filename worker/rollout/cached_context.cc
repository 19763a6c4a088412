#include "worker/rollout/cached_context.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "batch/work_sizes.h"
#include "worker/memory/device.h"
#include "worker/ops/delta_step.h"
#include "worker/ops/to_tensor.h"

namespace rankherd {
namespace {

constexpr std::array kPagedKinds = {CacheKind::kFull, CacheKind::kWindow};

int64_t SlotsRowOf(CacheKind kind) {
  return CachedContext::kPositions + 1 + static_cast<int64_t>(kind);
}

const BlockTable& PagesOf(const TokenSpan& span, CacheKind kind) {
  return kind == CacheKind::kFull ? *span.table : *span.window;
}

bool IsReused(const TokenSpan& span, CacheKind kind, int64_t offset) {
  return kind == CacheKind::kFull ? offset < span.reused
                                  : std::ranges::binary_search(span.reused_in_window, offset);
}

// Returns the pages and the lengths of a page table, as [2, height, width].
at::Tensor PageTableOf(const KvCache& cache, CacheKind kind, std::span<const TokenSpan> rows,
                       int64_t height, int64_t (*width_for)(int64_t)) {
  int64_t width = 0;
  for (const TokenSpan& row : rows) width = std::max(width, std::ssize(PagesOf(row, kind)));
  const BlockTable spare = {{cache.Of(kind).spare(), 1}};
  at::Tensor table = at::zeros({2, height, width_for(width)}, at::kInt);
  auto entries = table.accessor<int32_t, 3>();
  for (int64_t i = 0; i < height; ++i) {
    const BlockTable& runs = i < std::ssize(rows) ? PagesOf(rows[i], kind) : spare;
    for (int64_t column = 0; column < std::ssize(runs); ++column) {
      entries[0][i][column] = runs[column].page;
      entries[1][i][column] = runs[column].tokens;
    }
  }
  return table;
}

// Returns the first attention layer that has this kind of cache, or null if there is none.
const AttentionSpec* AttentionWith(const ModelConfig& config, CacheKind kind) {
  for (const LayerSpec& layer : config.layers) {
    const auto* spec = std::get_if<AttentionSpec>(&layer.mixer);
    if (spec != nullptr && spec->window.has_value() == (kind == CacheKind::kWindow)) return spec;
  }
  return nullptr;
}

at::Tensor Joined(const at::Tensor& of_rows, const at::Tensor& of_chunks) {
  if (!of_rows.defined() || !of_chunks.defined()) return of_rows.defined() ? of_rows : of_chunks;
  return at::cat({of_rows, of_chunks});
}

}  // namespace

std::vector<at::Tensor> CachedContext::DescribeRows(const KvCache& cache,
                                                    std::span<const TokenSpan> rows, int64_t height,
                                                    int64_t (*width_for)(int64_t)) {
  std::vector tensors = {at::zeros({SlotsRowOf(CacheKind::kState) + 1, height}, at::kLong)};
  auto facts = tensors.front().accessor<int64_t, 2>();
  for (int64_t i = 0; i < height; ++i) {
    const TokenSpan* row = i < std::ssize(rows) ? &rows[i] : nullptr;
    facts[SlotsRowOf(CacheKind::kState)][i] =
        row != nullptr ? row->state : cache.Of(CacheKind::kState).spare();
    for (const CacheKind kind : kPagedKinds) {
      const bool is_stored = row != nullptr && cache.Has(kind) && !IsReused(*row, kind, 0);
      facts[SlotsRowOf(kind)][i] =
          is_stored ? cache.LastSlotOf(PagesOf(*row, kind).back()) : cache.SpareSlot(kind);
    }
    if (row == nullptr) continue;
    facts[kTokens][i] = row->drawn_by ? ~*row->drawn_by : row->TokenAt(row->first);
    facts[kPositions][i] = MropePositionAt(row->first, row->prompt->images()).front();
  }
  for (const CacheKind kind : kPagedKinds) {
    if (cache.Has(kind)) tensors.push_back(PageTableOf(cache, kind, rows, height, width_for));
  }
  return tensors;
}

void CachedContext::ProtectStates(const KvCache& cache, at::TensorList rows) {
  if (cache.Has(CacheKind::kState))
    rows[0][SlotsRowOf(CacheKind::kState)].fill_(cache.Of(CacheKind::kState).spare());
}

CachedContext::CachedContext(const WeightLayout& layout, const KvCache& cache,
                             std::vector<Rotation> rotations, at::TensorList rows,
                             std::span<const TokenSpan> chunks)
    : config_(layout.config),
      cache_(cache),
      rotations_(std::move(rotations)),
      rows_(rows.empty() ? 0 : rows[0].size(1)) {
  size_t next_table = 1;
  for (const CacheKind kind : kPagedKinds) {
    if (!cache.Has(kind)) continue;
    if (rows_ > 0) {
      Pages& pages = pages_[static_cast<size_t>(kind)];
      const at::Tensor& table = rows[next_table++];
      pages.slots = rows[0][SlotsRowOf(kind)];
      if (const AttentionSpec* spec = AttentionWith(config_, kind)) {
        const int tp = layout.partition.tp;
        pages.rows = std::make_unique<PagedAttention>(
            PageTable{table[0], table[1]}, cache.page_tokens(),
            spec->LocalHeads(tp) / spec->LocalKvHeads(tp), spec->window);
      }
    }
    if (!chunks.empty()) PrepareChunks(kind, chunks);
  }
  if (rows_ > 0) states_of_rows_ = rows[0][SlotsRowOf(CacheKind::kState)];
  if (!chunks.empty() && cache.Has(CacheKind::kState)) PrepareScan(chunks);
}

void CachedContext::PrepareChunks(CacheKind kind, std::span<const TokenSpan> chunks) {
  std::vector<int64_t> slots;
  std::vector<ChunkAttention::Chunk> seen;
  for (const TokenSpan& chunk : chunks) {
    std::vector<int64_t> all = cache_.SlotsOf(PagesOf(chunk, kind));
    for (int64_t offset = 0; offset < chunk.count; ++offset) {
      slots.push_back(IsReused(chunk, kind, offset) ? cache_.SpareSlot(kind)
                                                    : all.end()[offset - chunk.count]);
    }
    seen.push_back({chunk.count, std::move(all)});
  }
  Pages& pages = pages_[static_cast<size_t>(kind)];
  pages.slots = Joined(pages.slots, ToIndex(slots, device()));
  if (const AttentionSpec* spec = AttentionWith(config_, kind))
    pages.chunks = std::make_unique<ChunkAttention>(seen, spec->window, device());
}

void CachedContext::PrepareScan(std::span<const TokenSpan> chunks) {
  std::vector<ScanSegment> segments;
  std::vector<int64_t> states;
  int64_t tokens = 0;
  for (const TokenSpan& chunk : chunks) {
    segments.push_back({chunk.count});
    states.push_back(chunk.state);
    tokens += chunk.count;
  }
  std::vector<int64_t> rows(tokens);
  std::iota(rows.begin(), rows.end(), 0);
  states_of_chunks_ = ToIndex(states, device());
  scan_ = std::make_unique<DeltaScan>(
      PlanScan(segments, rows, tokens, ScanChunkTokens(device().is_cuda()),
               config_.gated_delta()->taps - 1),
      device());
}

at::Tensor CachedContext::Attend(const BlockLayout& block, const AttentionSpec& /*spec*/,
                                 const ProjectedHeads& heads) const {
  const Pages& pages = pages_[static_cast<size_t>(cache_.plan().PlaceOf(block.index).kind)];
  const CachedLayer layer = cache_.Layer(block.index);
  if (pages.chunks == nullptr) return pages.rows->StoreAndAttend(heads, layer, pages.slots);
  // Only prefill needs the device to report progress. In decoding, the host waits for each token
  // anyway.
  ReportProgressOn(device());
  const auto [query, key, value] = heads.RotateAndStore(layer, pages.slots).Unpaired();
  const at::Tensor prefilled =
      (*pages.chunks)(layer, {query.slice(0, rows_), key.slice(0, rows_), value.slice(0, rows_)});
  return Joined(rows_ > 0 ? pages.rows->Attend(query.slice(0, 0, rows_), layer) : at::Tensor(),
                prefilled);
}

at::Tensor CachedContext::Recur(const BlockLayout& block, const DeltaInputs& inputs) const {
  const CachedState state = cache_.State(block.index, *inputs.spec);
  const auto tokens = [&](int64_t first, int64_t end) {
    return DeltaInputs{inputs.spec, inputs.tokens.slice(0, first, end), inputs.convolution,
                       inputs.decay};
  };
  at::Tensor decoded =
      rows_ > 0 ? StepStates(tokens(0, rows_), state, states_of_rows_) : at::Tensor();
  if (scan_ == nullptr) return decoded;
  ReportProgressOn(device());
  return Joined(decoded,
                scan_->Continue(tokens(rows_, inputs.tokens.size(0)), state, states_of_chunks_));
}

void CachedContext::RecordExperts(const BlockLayout& block, const at::Tensor& experts) const {
  if (!cache_.plan().records_routing()) return;
  const int64_t choices = experts.size(1);
  cache_.Routing()
      .narrow(1, config_.MoeLayersBefore(block.index) * choices, choices)
      .index_copy_(0, pages_[static_cast<size_t>(CacheKind::kFull)].slots, experts.to(at::kShort));
}

}  // namespace rankherd
