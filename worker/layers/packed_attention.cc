#include "worker/layers/packed_attention.h"

#include <numeric>
#include <utility>

#include "worker/ops/dispatch.h"
#include "worker/ops/pullback.h"
#include "worker/ops/rows.h"
#include "worker/ops/to_tensor.h"

namespace rankherd {
namespace {

AttentionKernel KernelWithinRuns(const wire::MicroBatch& batch, at::Device device) {
  std::vector<int32_t> bounds(batch.segment_lengths_size() + 1);
  std::inclusive_scan(batch.segment_lengths().begin(), batch.segment_lengths().end(),
                      bounds.begin() + 1);
  return {bounds, bounds, /*causal=*/true, device};
}

}  // namespace

PackedAttention::PackedAttention(const BatchShare& share, ProcessGroup context, at::Device device,
                                 std::optional<int64_t> window)
    : context_(std::move(context)), within_runs_(KernelWithinRuns(share.batch, device)) {
  for (const AttentionPass& pass : share.passes) {
    passes_.push_back({ToIndex(pass.queries, device),
                       ToIndex(pass.keys, device),
                       {pass.query_bounds, pass.key_bounds, /*causal=*/false, device}});
  }
  if (const std::optional<AttentionPass>& pass = share.windowed) {
    windowed_.emplace(
        at::Tensor(), ToIndex(pass->keys, device),
        AttentionKernel(pass->query_bounds, pass->key_bounds, /*causal=*/true, device, window));
  }
}

at::Tensor PackedAttention::operator()(const std::string& layer, const ProjectedHeads& heads,
                                       bool has_window) const {
  const std::string label = layer + ".attention.kv";
  const RotatedHeads rotated = heads.Rotate();
  const Pass* windowed = has_window && windowed_ ? &*windowed_ : nullptr;
  const AttentionOutput attended =
      windowed != nullptr ? windowed->kernel.Forward(InputsOf(*windowed, label, rotated))
                          : Forward(label, rotated);
  const auto pullback = [this, label, heads = heads.ForBackward(), rotated, attended,
                         windowed](const at::Tensor& given) {
    const at::Tensor gradient = WithDenseRows(given);
    return std::vector{heads.Backward(
        windowed != nullptr ? BackwardInWindow(*windowed, label, rotated, attended, gradient)
                            : Backward(label, rotated, attended, gradient))};
  };
  return WithPullback(attended.output, {heads.qkv}, pullback);
}

AttentionInputs PackedAttention::InputsOf(const Pass& pass, const std::string& label,
                                          const RotatedHeads& heads) const {
  const at::Tensor all_pairs = context_.AllGather(heads.pairs, label);
  const std::vector<at::Tensor> own =
      GatherRows({{all_pairs.select(1, 0), pass.keys}, {all_pairs.select(1, 1), pass.keys}});
  return {heads.query, own[0], own[1]};
}

AttentionInputs PackedAttention::BackwardInWindow(const Pass& pass, const std::string& label,
                                                  const RotatedHeads& heads,
                                                  const AttentionOutput& attended,
                                                  const at::Tensor& gradient) const {
  const AttentionInputs found =
      pass.kernel.Backward(InputsOf(pass, label + ".again", heads), attended, gradient);
  std::vector<int64_t> sizes = heads.pairs.sizes().vec();
  sizes[0] *= context_.size();
  const at::Tensor of_all_pairs =
      at::zeros(sizes, gradient.options().dtype(at::kFloat))
          .index_add_(0, pass.keys, at::stack({found.key, found.value}, 1).to(at::kFloat));
  const at::Tensor of_pairs = context_.ReduceScatter(of_all_pairs, label + ".backward");
  return RotatedHeads{found.query, of_pairs.to(gradient.scalar_type())}.Unpaired();
}

AttentionOutput PackedAttention::Forward(const std::string& label,
                                         const RotatedHeads& heads) const {
  const AttentionInputs all =
      RotatedHeads{heads.query, context_.AllGather(heads.pairs, label)}.Unpaired();
  const AttentionOutput attended = within_runs_.Forward(heads.Unpaired());
  for (const auto& [queries, keys, kernel] : passes_) {
    const std::vector<at::Tensor> own =
        GatherRows({{all.query, queries}, {all.key, keys}, {all.value, keys}});
    MergeAttention(attended, queries, kernel.Forward({own[0], own[1], own[2]}));
  }
  return attended;
}

AttentionInputs PackedAttention::Backward(const std::string& label, const RotatedHeads& heads,
                                          const AttentionOutput& attended,
                                          const at::Tensor& gradient) const {
  const at::Tensor all_pairs = context_.AllGather(heads.pairs, label + ".again");
  const AttentionInputs all = RotatedHeads{heads.query, all_pairs}.Unpaired();
  const bool is_alone = context_.size() == 1;
  // CUDA's kernels compute a KV head's gradient once for each query head, and launch two more
  // kernels to sum those. Given repeated KV heads, they leave the sums to the heads' own backward.
  const int64_t repeats =
      is_alone && SuitsGpuKernels(all.query) ? all.query.size(1) / all.key.size(1) : 1;
  const auto select = [&](const Pass& pass) {
    return std::vector<RowGather>{{all.query, pass.queries},       {all.key, pass.keys, repeats},
                                  {all.value, pass.keys, repeats}, {attended.output, pass.queries},
                                  {attended.lse, pass.queries},    {gradient, pass.queries}};
  };

  // The first pass's inputs are gathered by the same kernel as those for the runs themselves.
  std::vector<RowGather> gathers = passes_.empty() ? std::vector<RowGather>() : select(passes_[0]);
  for (const at::Tensor& x : heads.pairs.unbind(1)) gathers.push_back({x, {}, repeats});
  std::vector<at::Tensor> own = GatherRows(gathers);
  AttentionInputs sums =
      within_runs_.Backward({heads.query, own.rbegin()[1], own.back()}, attended, gradient);
  own.resize(own.size() - 2);

  // With context parallelism, several problems may have the same key, and other ranks hold keys.
  const at::Tensor of_all_pairs = is_alone ? at::Tensor() : at::zeros_like(all_pairs, at::kFloat);
  for (const Pass& pass : passes_) {
    if (own.empty()) own = GatherRows(select(pass));
    const AttentionInputs found =
        pass.kernel.Backward({own[0], own[1], own[2]}, {own[3], own[4]}, own[5]);
    own.clear();
    std::vector<RowScatter> terms = {{sums.query, pass.queries, found.query}};
    if (is_alone) {
      terms.insert(terms.end(),
                   {{sums.key, pass.keys, found.key}, {sums.value, pass.keys, found.value}});
    } else {
      of_all_pairs.index_add_(0, pass.keys, at::stack({found.key, found.value}, 1).to(at::kFloat));
    }
    AddToRows(terms);
  }
  if (is_alone) return sums;
  const at::Tensor of_pairs = context_.ReduceScatter(of_all_pairs, label + ".backward")
                                  .add_(at::stack({sums.key, sums.value}, 1));
  return RotatedHeads{sums.query, of_pairs.to(gradient.scalar_type())}.Unpaired();
}

}  // namespace rankherd
