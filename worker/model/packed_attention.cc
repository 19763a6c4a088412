#include "worker/model/packed_attention.h"

#include <algorithm>
#include <cmath>

#include "worker/model/device.h"

namespace rankherd {
namespace {

struct TokenRun {
  int64_t start = 0;
  int64_t length = 0;
};

// Segments that attend to the same prefix, which may be empty.
struct Siblings {
  TokenRun prefix;
  std::vector<TokenRun> runs;
};

std::vector<Siblings> GroupSiblings(const wire::MicroBatch& batch) {
  std::vector<Siblings> groups;
  std::vector<size_t> children_of(batch.segment_lengths_size());
  int64_t start = 0;
  for (int segment = 0; segment < batch.segment_lengths_size(); ++segment) {
    const TokenRun run = {start, batch.segment_lengths(segment)};
    start += run.length;
    if (const int parent = batch.segment_parents(segment); parent >= 0) {
      groups[children_of[parent]].runs.push_back(run);
    } else {
      groups.push_back({.prefix = {}, .runs = {run}});
      children_of[segment] = groups.size();
      groups.push_back({.prefix = run, .runs = {}});
    }
  }
  std::erase_if(groups, [](const Siblings& group) { return group.runs.empty(); });
  return groups;
}

// Padding repeats the last token.
void AppendPadded(std::vector<int64_t>& tokens, TokenRun run, int64_t width) {
  for (int64_t i = 0; i < width; ++i) tokens.push_back(run.start + std::min(i, run.length - 1));
}

}  // namespace

PackedAttention::PackedAttention(const wire::MicroBatch& batch, at::TensorOptions options) {
  std::vector<int64_t> query_tokens;
  std::vector<int64_t> key_tokens;
  std::vector<int64_t> places(batch.tokens_size());
  for (const auto& [prefix, runs] : GroupSiblings(batch)) {
    const int64_t width = std::ranges::max(runs, {}, &TokenRun::length).length;
    for (const TokenRun& run : runs) {
      for (int64_t i = 0; i < run.length; ++i) places[run.start + i] = std::ssize(query_tokens) + i;
      AppendPadded(query_tokens, run, width);
      AppendPadded(key_tokens, prefix, prefix.length);
      AppendPadded(key_tokens, run, width);
    }
    Tile& tile = tiles_.emplace_back(Tile{.rows = std::ssize(runs), .mask = {}});
    if (prefix.length > 0) {
      tile.mask =
          at::full({width, prefix.length + width}, -INFINITY, options).triu(prefix.length + 1);
    }
    query_counts_.push_back(tile.rows * width);
    key_counts_.push_back(tile.rows * (prefix.length + width));
  }
  query_tokens_ = ToIndex(query_tokens, options.device());
  key_tokens_ = ToIndex(key_tokens, options.device());
  places_ = ToIndex(places, options.device());
}

at::Tensor PackedAttention::operator()(const at::Tensor& query, const at::Tensor& key,
                                       const at::Tensor& value) const {
  const int64_t heads = query.size(1);
  const int64_t dim = query.size(2);
  // CUDA's fused kernels take a mask or grouped heads, and not both.
  const auto for_each_head = [&](const at::Tensor& x) {
    return x.unsqueeze(2).expand({-1, -1, heads / x.size(1), -1}).reshape({-1, heads, dim});
  };
  const auto queries = query.index_select(0, query_tokens_).split_with_sizes(query_counts_);
  const auto keys = for_each_head(key).index_select(0, key_tokens_).split_with_sizes(key_counts_);
  const auto values =
      for_each_head(value).index_select(0, key_tokens_).split_with_sizes(key_counts_);

  std::vector<at::Tensor> outputs;
  for (size_t i = 0; i < tiles_.size(); ++i) {
    const Tile& tile = tiles_[i];
    const auto tiled = [&](const at::Tensor& x) {  // -> [rows, heads, length, dim]
      return x.view({tile.rows, -1, heads, dim}).transpose(1, 2);
    };
    const bool causal = !tile.mask.defined();
    const at::Tensor output =
        at::scaled_dot_product_attention(tiled(queries[i]), tiled(keys[i]), tiled(values[i]),
                                         causal ? std::nullopt : std::optional(tile.mask),
                                         /*dropout_p=*/0, causal);
    outputs.push_back(output.transpose(1, 2).reshape({-1, heads, dim}));
  }
  return at::cat(outputs).index_select(0, places_);
}

}  // namespace rankherd
