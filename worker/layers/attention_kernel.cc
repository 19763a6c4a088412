#include "worker/layers/attention_kernel.h"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "common/math.h"
#include "rankherd/progress.h"
#include "sharding/slice.h"
#include "worker/ops/cpu_attention.h"
#include "worker/ops/to_tensor.h"

namespace rankherd {
namespace {

at::Tensor PadLastAxis(const at::Tensor& x, int64_t multiple, double value = 0) {
  const int64_t missing = RoundUp(x.size(-1), multiple) - x.size(-1);
  return missing == 0 ? x : at::constant_pad_nd(x, {0, missing}, value);
}

at::Tensor FitHeadSize(const at::Tensor& x) {
  return x.is_cuda() ? PadLastAxis(x, kCudaHeadMultiple) : x;
}

// Pads the head size for CUDA's kernels. The memory-efficient kernel does not support GQA, so for
// that kernel each KV head is also repeated once per query head.
AttentionInputs FitToKernel(const AttentionInputs& inputs) {
  const auto& [query, key, value] = inputs;
  const int64_t repeats =
      query.is_cuda() && !SuitsCudaFlash(query) ? query.size(1) / key.size(1) : 1;
  const auto fit = [&](const at::Tensor& x) {
    return FitHeadSize(repeats == 1 ? x : x.repeat_interleave(repeats, 1));
  };
  return {FitHeadSize(query), fit(key), fit(value)};
}

// Reverses FitToKernel() on an output or a gradient, so that it has the shape of `original`. The
// padding is cut off, and repeated KV heads are summed.
at::Tensor UndoFit(const at::Tensor& gradient, const at::Tensor& original) {
  const at::Tensor cut = gradient.narrow(2, 0, original.size(2));
  return cut.size(1) == original.size(1) ? cut : cut.unflatten(1, {original.size(1), -1}).sum(2);
}

double ScaleOf(const AttentionInputs& inputs) { return 1 / std::sqrt(inputs.query.size(2)); }

}  // namespace

// Returns the tile's queries as a batch: [tokens, heads, ...] -> [problems, heads, tokens, ...].
at::Tensor AttentionKernel::Tile::Queries(const at::Tensor& x) const {
  return x.narrow(0, first_query, problems * queries).unflatten(0, {problems, -1}).transpose(1, 2);
}

at::Tensor AttentionKernel::Tile::Keys(const at::Tensor& x) const {
  return x.narrow(0, first_key, problems * keys).unflatten(0, {problems, -1}).transpose(1, 2);
}

AttentionKernel::AttentionKernel(const std::vector<int32_t>& query_bounds,
                                 const std::vector<int32_t>& key_bounds, bool causal,
                                 at::Device device, std::optional<int64_t> window)
    : causal_(causal),
      window_(window),
      host_query_bounds_(query_bounds),
      host_key_bounds_(key_bounds),
      query_bounds_(ToTensor(query_bounds, at::TensorOptions(device).dtype(at::kInt))),
      key_bounds_(ToTensor(key_bounds, query_bounds_.options())) {
  for (size_t i = 0; i + 1 < query_bounds.size(); ++i) {
    const int64_t queries = query_bounds[i + 1] - query_bounds[i];
    const int64_t keys = key_bounds[i + 1] - key_bounds[i];
    constexpr int64_t kMaskedQueries = 256;
    for (int64_t first = 0; window && first < queries; first += kMaskedQueries) {
      const int64_t count = std::min(kMaskedQueries, queries - first);
      const int64_t before = keys - queries + first;
      const int64_t skipped = std::max<int64_t>(0, before - (*window - 1));
      AddTile(
          {1, query_bounds[i] + first, count, key_bounds[i] + skipped, before + count - skipped});
    }
    if (!window) AddTile({1, query_bounds[i], queries, key_bounds[i], keys});
    most_queries_ = std::max(most_queries_, queries);
    most_keys_ = std::max(most_keys_, keys);
  }
}

void AttentionKernel::AddTile(const Tile& tile) {
  if (!tiles_.empty()) {
    Tile& last = tiles_.back();
    if (last.queries == tile.queries && last.keys == tile.keys &&
        last.first_key + last.problems * last.keys == tile.first_key) {
      ++last.problems;
      return;
    }
  }
  tiles_.push_back(tile);
}

std::optional<at::Tensor> AttentionKernel::MaskOf(const Tile& tile, const at::Tensor& like) const {
  if (!window_) return std::nullopt;
  // CUDA's kernel needs aligned rows.
  const at::Tensor hidden =
      at::full({tile.queries, RoundUp(tile.keys, 16)}, -INFINITY, like.options());
  const int64_t before = tile.keys - tile.queries;
  const at::Tensor mask =
      (hidden.triu(before + 1) + hidden.tril(before - *window_)).slice(1, 0, tile.keys);
  return like.is_cuda() ? mask.expand({like.size(0), like.size(1), -1, -1}) : mask.contiguous();
}

std::pair<std::optional<int64_t>, std::optional<int64_t>> AttentionKernel::FlashWindow() const {
  if (!window_) return {};
  return {*window_ - 1, 0};
}

AttentionOutput AttentionKernel::Forward(const AttentionInputs& inputs) const {
  const AttentionInputs fitted = FitToKernel(inputs);
  AttentionOutput attended;
  if (SuitsCudaFlash(inputs.query)) {
    const auto found = at::_flash_attention_forward(
        fitted.query, fitted.key, fitted.value, query_bounds_, key_bounds_, most_queries_,
        most_keys_, /*dropout_p=*/0, causal_, /*return_debug_mask=*/false, ScaleOf(inputs),
        FlashWindow().first, FlashWindow().second);
    attended = {std::get<0>(found), std::get<1>(found).t()};
  } else if (CpuAttention::Suits(inputs.query)) {
    attended = CpuAttention{host_query_bounds_, host_key_bounds_, causal_, window_}.Forward(inputs);
  } else {
    attended = ForwardByTiles(fitted, ScaleOf(inputs));
  }
  return {UndoFit(attended.output, inputs.query), attended.lse};
}

AttentionInputs AttentionKernel::Backward(const AttentionInputs& inputs,
                                          const AttentionOutput& attended,
                                          const at::Tensor& output_gradient) const {
  const AttentionInputs fitted = FitToKernel(inputs);
  const at::Tensor output = FitHeadSize(attended.output).contiguous();
  const at::Tensor gradient = FitHeadSize(output_gradient).contiguous();
  AttentionInputs found;
  if (SuitsCudaFlash(inputs.query)) {
    const at::Tensor no_dropout = at::empty({2}, output.options().dtype(at::kUInt64));
    std::tie(found.query, found.key, found.value) = at::_flash_attention_backward(
        gradient, fitted.query, fitted.key, fitted.value, output, attended.lse.t().contiguous(),
        query_bounds_, key_bounds_, most_queries_, most_keys_, /*dropout_p=*/0, causal_, no_dropout,
        no_dropout[0], ScaleOf(inputs), FlashWindow().first, FlashWindow().second);
  } else if (CpuAttention::Suits(inputs.query)) {
    found = CpuAttention{host_query_bounds_, host_key_bounds_, causal_, window_}.Backward(
        inputs, attended, gradient);
  } else {
    found = BackwardByTiles(fitted, {output, attended.lse}, gradient, ScaleOf(inputs));
  }
  return {UndoFit(found.query, inputs.query), UndoFit(found.key, inputs.key),
          UndoFit(found.value, inputs.value)};
}

AttentionOutput AttentionKernel::ForwardByTiles(const AttentionInputs& inputs, double scale) const {
  const at::TensorOptions options = inputs.query.options();
  AttentionOutput attended = {
      at::empty(inputs.query.sizes(), options),
      at::empty(inputs.query.sizes().slice(0, 2), options.dtype(at::kFloat))};
  for (const Tile& tile : tiles_) {
    ReportProgress();
    const at::Tensor query = tile.Queries(inputs.query);
    const at::Tensor key = tile.Keys(inputs.key);
    const at::Tensor value = tile.Keys(inputs.value);
    const std::optional<at::Tensor> mask = MaskOf(tile, query);
    const bool causal = causal_ && !mask;
    AttentionOutput found;
    if (query.is_cuda()) {
      std::tie(found.output, found.lse, std::ignore, std::ignore) =
          at::_scaled_dot_product_efficient_attention(query, key, value, mask,
                                                      /*compute_log_sumexp=*/true, /*dropout_p=*/0,
                                                      causal, scale);
    } else {
      std::tie(found.output, found.lse) = at::_scaled_dot_product_flash_attention_for_cpu(
          query, key, value, /*dropout_p=*/0, causal, mask, scale);
    }
    tile.Queries(attended.output).copy_(found.output);
    tile.Queries(attended.lse).copy_(found.lse.narrow(2, 0, tile.queries));
  }
  return attended;
}

AttentionInputs AttentionKernel::BackwardByTiles(const AttentionInputs& inputs,
                                                 const AttentionOutput& attended,
                                                 const at::Tensor& output_gradient,
                                                 double scale) const {
  const auto like = [&](const at::Tensor& x) {
    return window_ ? at::zeros(x.sizes(), x.options()) : at::empty(x.sizes(), x.options());
  };
  const auto store = [&](const at::Tensor& to, const at::Tensor& from) {
    window_ ? to.add_(from) : to.copy_(from);
  };
  AttentionInputs gradients = {like(inputs.query), like(inputs.key), like(inputs.value)};
  for (const Tile& tile : tiles_) {
    ReportProgress();
    const at::Tensor gradient = tile.Queries(output_gradient);
    const at::Tensor query = tile.Queries(inputs.query);
    const at::Tensor key = tile.Keys(inputs.key);
    const at::Tensor value = tile.Keys(inputs.value);
    const at::Tensor output = tile.Queries(attended.output);
    const at::Tensor lse = tile.Queries(attended.lse);
    const std::optional<at::Tensor> mask = MaskOf(tile, query);
    const bool causal = causal_ && !mask;
    AttentionInputs found;
    if (query.is_cuda()) {
      const at::Tensor no_dropout = at::zeros({}, at::kLong);
      // The backward kernel expects the log-sum-exp padded to a multiple of 32, as the forward
      // kernel returns it.
      std::tie(found.query, found.key, found.value, std::ignore) =
          at::_scaled_dot_product_efficient_attention_backward(
              gradient, query, key, value, mask.value_or(at::Tensor()), output,
              PadLastAxis(lse, 32, INFINITY).contiguous(), no_dropout, no_dropout,
              /*dropout_p=*/0, {true, true, true, false}, causal, scale);
    } else {
      std::tie(found.query, found.key, found.value) =
          at::_scaled_dot_product_flash_attention_for_cpu_backward(
              gradient, query, key, value, output, lse, /*dropout_p=*/0, causal, mask, scale);
    }
    tile.Queries(gradients.query).copy_(found.query);
    store(tile.Keys(gradients.key), found.key);
    store(tile.Keys(gradients.value), found.value);
  }
  return gradients;
}

}  // namespace rankherd
