#include "models/cache_plan.h"

#include <algorithm>
#include <limits>

#include "batch/work_sizes.h"

namespace rankherd {

CachePlan::CachePlan(const ModelConfig& config, int tp, int64_t page_tokens, int64_t element_bytes,
                     bool records_routing)
    : page_tokens_(page_tokens),
      element_bytes_(element_bytes),
      window_(config.window().value_or(0)),
      records_routing_(records_routing) {
  for (const LayerSpec& layer : config.layers) {
    const LayerCache cache =
        std::visit([&](const auto& spec) { return CacheOf(spec, tp, page_tokens); }, layer.mixer);
    std::vector<CacheTensor>& own = tensors_[static_cast<size_t>(cache.kind)];
    places_.push_back({cache.kind, own.size()});
    own.insert(own.end(), cache.tensors.begin(), cache.tensors.end());
  }
  if (records_routing) {
    tensors_[static_cast<size_t>(CacheKind::kFull)].push_back(
        {1, page_tokens, config.choices_per_token(), CacheTensor::Type::kInt16});
  }
}

int64_t CachePlan::BytesOfOne(CacheKind kind) const {
  int64_t bytes = 0;
  for (const auto& [heads, rows, columns, type] : TensorsOf(kind)) {
    const int64_t fixed = type == CacheTensor::Type::kFloat32 ? 4 : 2;
    bytes +=
        heads * rows * columns * (type == CacheTensor::Type::kCompute ? element_bytes_ : fixed);
  }
  return bytes;
}

double CachePlan::BytesOf(const CacheSize& size) const {
  const auto bytes = [&](CacheKind kind, int64_t count) {
    return static_cast<double>(BytesOfOne(kind)) * static_cast<double>(count + 1);
  };
  return bytes(CacheKind::kFull, size.pages) + bytes(CacheKind::kWindow, size.window_pages) +
         bytes(CacheKind::kState, size.states);
}

CacheLimits CachePlan::LimitsFor(double bytes, int64_t longest, int64_t prefill_tokens) const {
  CacheLimits limits = {.pages = 0,
                        .page_tokens = page_tokens_,
                        .rows = kMaxDecodeRows,
                        .prefill_tokens = prefill_tokens,
                        .context_tokens = kPrefillContextTokens,
                        .window = window_};
  const auto page = static_cast<double>(BytesOfOne(CacheKind::kFull));
  const auto window_page = static_cast<double>(BytesOfOne(CacheKind::kWindow));
  const auto state = static_cast<double>(BytesOfOne(CacheKind::kState));
  const int64_t pages = std::max<int64_t>(1, limits.PagesFor(longest));
  const int64_t window_pages = window_ == 0 ? 0 : std::min(pages, limits.PagesToSlide());
  // A sequence has its own state, and the one that is kept for its prompt.
  const double sequences = bytes / (page * static_cast<double>(pages) +
                                    window_page * static_cast<double>(window_pages) + 2 * state);

  // The attention kernels index slots with 32 bits, and each kind has one spare page.
  const int64_t most_pages = std::numeric_limits<int32_t>::max() / page_tokens_ - 1;
  const auto within = [](double count, int64_t least, int64_t most) {
    return std::min(most, std::max(least, static_cast<int64_t>(std::min(count, 0x1p40))));
  };
  limits.window_pages =
      within(sequences * static_cast<double>(window_pages), window_pages, most_pages);
  if (state > 0) {
    limits.states = within(2 * sequences, 1, int64_t{4} * kMaxDecodeRows);
    limits.rows = std::min(limits.rows, limits.states);
  }
  bytes -= window_page * static_cast<double>(limits.window_pages) +
           state * static_cast<double>(limits.states);
  // Without full attention, a page only records which tokens have been seen.
  limits.pages = page == 0 ? most_pages : within(bytes / page, pages, most_pages);
  return limits;
}

}  // namespace rankherd
