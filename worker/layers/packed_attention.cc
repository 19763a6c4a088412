#include "worker/layers/packed_attention.h"

#include <numeric>
#include <utility>

#include "worker/memory/device.h"
#include "worker/ops/pullback.h"

namespace rankherd {
namespace {

AttentionKernel KernelWithinRuns(const wire::MicroBatch& batch, at::Device device) {
  std::vector<int32_t> bounds(batch.segment_lengths_size() + 1);
  std::inclusive_scan(batch.segment_lengths().begin(), batch.segment_lengths().end(),
                      bounds.begin() + 1);
  return {bounds, bounds, /*causal=*/true, device};
}

AttentionInputs Unpaired(const at::Tensor& query, const at::Tensor& pairs) {
  return {query, pairs.select(1, 0), pairs.select(1, 1)};
}

}  // namespace

AttentionInputs PackedAttention::Pass::Select(const at::Tensor& query,
                                              const at::Tensor& all_pairs) const {
  return Unpaired(query.index_select(0, queries), all_pairs.index_select(0, keys));
}

PackedAttention::PackedAttention(const BatchShare& share, ProcessGroup context, at::Device device)
    : context_(std::move(context)), within_runs_(KernelWithinRuns(share.batch, device)) {
  for (const AttentionPass& pass : share.passes) {
    passes_.push_back({ToIndex(pass.queries, device),
                       ToIndex(pass.keys, device),
                       {pass.query_bounds, pass.key_bounds, /*causal=*/false, device}});
  }
}

at::Tensor PackedAttention::operator()(const std::string& layer, const at::Tensor& query,
                                       const at::Tensor& key, const at::Tensor& value) const {
  const std::string label = layer + ".attention.kv";
  const at::Tensor pairs = at::stack({key, value}, 1);
  const AttentionOutput attended = Forward(label, query.detach(), pairs.detach());
  return WithPullback(attended.output, {query, pairs},
                      [this, label, query = query.detach(), pairs = pairs.detach(),
                       attended](const at::Tensor& gradient) {
                        return Backward(label, query, pairs, attended, gradient);
                      });
}

AttentionOutput PackedAttention::Forward(const std::string& label, const at::Tensor& query,
                                         const at::Tensor& pairs) const {
  const at::Tensor all_pairs = context_.AllGather(pairs, label);
  const auto [within, lse] = within_runs_.Forward(Unpaired(query, pairs));
  if (passes_.empty()) return {within, lse};
  const at::Tensor output = within.to(at::kFloat);
  for (const Pass& pass : passes_)
    MergeAttention({output, lse}, pass.queries, pass.kernel.Forward(pass.Select(query, all_pairs)));
  return {output.to(query.scalar_type()), lse};
}

std::vector<at::Tensor> PackedAttention::Backward(const std::string& label, const at::Tensor& query,
                                                  const at::Tensor& pairs,
                                                  const AttentionOutput& attended,
                                                  const at::Tensor& gradient) const {
  const auto paired = [](const AttentionInputs& found) {
    return at::stack({found.key, found.value}, 1).to(at::kFloat);
  };
  const at::Tensor all_pairs = context_.AllGather(pairs, label + ".again");
  const at::Tensor all_pairs_gradient = at::zeros_like(all_pairs, at::kFloat);
  const AttentionInputs within = within_runs_.Backward(Unpaired(query, pairs), attended, gradient);
  const at::Tensor query_gradient = within.query.to(at::kFloat);
  for (const Pass& pass : passes_) {
    const auto selected = [&](const at::Tensor& x) { return x.index_select(0, pass.queries); };
    const AttentionInputs found = pass.kernel.Backward(
        pass.Select(query, all_pairs), {selected(attended.output), selected(attended.lse)},
        selected(gradient));
    query_gradient.index_add_(0, pass.queries, found.query.to(at::kFloat));
    all_pairs_gradient.index_add_(0, pass.keys, paired(found));
  }
  const at::Tensor pairs_gradient =
      context_.ReduceScatter(all_pairs_gradient, label + ".backward").add_(paired(within));
  return {query_gradient.to(query.scalar_type()), pairs_gradient.to(pairs.scalar_type())};
}

}  // namespace rankherd
