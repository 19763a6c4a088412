#include "worker/layers/attention_kernel.h"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "common/math.h"
#include "rankherd/progress.h"
#include "sharding/slice.h"
#include "worker/memory/device.h"
#include "worker/ops/cpu_attention.h"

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
                                 at::Device device)
    : causal_(causal),
      host_query_bounds_(query_bounds),
      host_key_bounds_(key_bounds),
      query_bounds_(ToTensor(query_bounds, at::TensorOptions(device).dtype(at::kInt))),
      key_bounds_(ToTensor(key_bounds, query_bounds_.options())) {
  for (size_t i = 0; i + 1 < query_bounds.size(); ++i) {
    const int64_t queries = query_bounds[i + 1] - query_bounds[i];
    const int64_t keys = key_bounds[i + 1] - key_bounds[i];
    if (tiles_.empty() || tiles_.back().queries != queries || tiles_.back().keys != keys)
      tiles_.push_back({0, query_bounds[i], queries, key_bounds[i], keys});
    ++tiles_.back().problems;
    most_queries_ = std::max(most_queries_, queries);
    most_keys_ = std::max(most_keys_, keys);
  }
}

AttentionOutput AttentionKernel::Forward(const AttentionInputs& inputs) const {
  const AttentionInputs fitted = FitToKernel(inputs);
  AttentionOutput attended;
  if (SuitsCudaFlash(inputs.query)) {
    const auto found = at::_flash_attention_forward(
        fitted.query, fitted.key, fitted.value, query_bounds_, key_bounds_, most_queries_,
        most_keys_, /*dropout_p=*/0, causal_, /*return_debug_mask=*/false, ScaleOf(inputs));
    attended = {std::get<0>(found), std::get<1>(found).t()};
  } else if (CpuAttention::Suits(inputs.query)) {
    attended = CpuAttention{host_query_bounds_, host_key_bounds_, causal_}.Forward(inputs);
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
        no_dropout[0], ScaleOf(inputs));
  } else if (CpuAttention::Suits(inputs.query)) {
    found = CpuAttention{host_query_bounds_, host_key_bounds_, causal_}.Backward(inputs, attended,
                                                                                 gradient);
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
    AttentionOutput found;
    if (query.is_cuda()) {
      std::tie(found.output, found.lse, std::ignore, std::ignore) =
          at::_scaled_dot_product_efficient_attention(query, key, value, /*attn_bias=*/{},
                                                      /*compute_log_sumexp=*/true, /*dropout_p=*/0,
                                                      causal_, scale);
    } else {
      std::tie(found.output, found.lse) = at::_scaled_dot_product_flash_attention_for_cpu(
          query, key, value, /*dropout_p=*/0, causal_, /*attn_mask=*/{}, scale);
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
  const auto like = [](const at::Tensor& x) { return at::empty(x.sizes(), x.options()); };
  AttentionInputs gradients = {like(inputs.query), like(inputs.key), like(inputs.value)};
  for (const Tile& tile : tiles_) {
    ReportProgress();
    const at::Tensor gradient = tile.Queries(output_gradient);
    const at::Tensor query = tile.Queries(inputs.query);
    const at::Tensor key = tile.Keys(inputs.key);
    const at::Tensor value = tile.Keys(inputs.value);
    const at::Tensor output = tile.Queries(attended.output);
    const at::Tensor lse = tile.Queries(attended.lse);
    AttentionInputs found;
    if (query.is_cuda()) {
      const at::Tensor no_dropout = at::zeros({}, at::kLong);
      // The backward kernel expects the log-sum-exp padded to a multiple of 32, as the forward
      // kernel returns it.
      std::tie(found.query, found.key, found.value, std::ignore) =
          at::_scaled_dot_product_efficient_attention_backward(
              gradient, query, key, value, /*attn_bias=*/{}, output,
              PadLastAxis(lse, 32, INFINITY).contiguous(), no_dropout, no_dropout,
              /*dropout_p=*/0, {true, true, true, false}, causal_, scale);
    } else {
      std::tie(found.query, found.key, found.value) =
          at::_scaled_dot_product_flash_attention_for_cpu_backward(
              gradient, query, key, value, output, lse, /*dropout_p=*/0, causal_,
              /*attn_mask=*/{}, scale);
    }
    tile.Queries(gradients.query).copy_(found.query);
    tile.Keys(gradients.key).copy_(found.key);
    tile.Keys(gradients.value).copy_(found.value);
  }
  return gradients;
}

}  // namespace rankherd
