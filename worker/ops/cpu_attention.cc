#include "worker/ops/cpu_attention.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <array>

#include "rankherd/progress.h"
#include "worker/ops/dispatch.h"

namespace rankherd {
namespace {

AttentionHead::Rows RowsOfHead(const at::Tensor& x, int64_t first, int64_t head, int64_t heads) {
  if (!x.defined()) return {};
  return {x.data_ptr<float>() + first * x.stride(0) + head * x.size(1) / heads * x.stride(1),
          x.stride(0)};
}

void ForEachHead(const CpuAttention& problems, const AttentionInputs& inputs,
                 const AttentionOutput& attended, const at::Tensor& output_gradient,
                 const AttentionInputs& gradients, void (*kernel)(const AttentionHead&)) {
  const auto& [query_bounds, key_bounds, causal, window] = problems;
  const int64_t heads = inputs.query.size(1);
  const int64_t dim = inputs.query.size(2);
  int64_t most_keys = 0;
  for (size_t i = 1; i < key_bounds.size(); ++i)
    most_keys = std::max<int64_t>(most_keys, key_bounds[i] - key_bounds[i - 1]);
  const ThreadScratch scratch(AttentionHead::ScratchFloats(most_keys, dim));
  ForEachTask((std::ssize(key_bounds) - 1) * heads, [&](int64_t task) {
    if (at::get_thread_num() == 0) ReportProgress();
    const int64_t problem = task / heads;
    const auto queries = [&](const at::Tensor& x) {
      return RowsOfHead(x, query_bounds[problem], task % heads, heads);
    };
    const auto keys = [&](const at::Tensor& x) {
      return RowsOfHead(x, key_bounds[problem], task % heads, heads);
    };
    kernel({query_bounds[problem + 1] - query_bounds[problem],
            key_bounds[problem + 1] - key_bounds[problem], dim, causal, window.value_or(most_keys),
            scratch.own(), queries(inputs.query), keys(inputs.key), keys(inputs.value),
            queries(attended.output), queries(attended.lse), queries(output_gradient),
            queries(gradients.query), keys(gradients.key), keys(gradients.value)});
  });
}

}  // namespace

bool CpuAttention::Suits(const at::Tensor& query) {
  return ThisProcessor().prefers_own_matmul && CpuKernelsFor(query) != nullptr &&
         query.scalar_type() == at::kFloat;
}

AttentionOutput CpuAttention::Forward(const AttentionInputs& inputs) const {
  const at::Tensor& query = inputs.query;
  AttentionOutput attended = {query.new_empty(query.sizes()),
                              query.new_empty(query.sizes().slice(0, 2))};
  ForEachHead(*this, inputs, attended, {}, {}, CpuKernelsFor(query)->attend_forward);
  return attended;
}

AttentionInputs CpuAttention::Backward(const AttentionInputs& inputs,
                                       const AttentionOutput& attended,
                                       const at::Tensor& output_gradient) const {
  const at::Tensor& query = inputs.query;
  const std::array of_keys = {inputs.key.size(0), query.size(1), query.size(2)};
  AttentionInputs gradients = {query.new_empty(query.sizes()), query.new_empty(of_keys),
                               query.new_empty(of_keys)};
  ForEachHead(*this, inputs, attended, output_gradient, gradients,
              CpuKernelsFor(query)->attend_backward);
  return gradients;
}

}  // namespace rankherd
