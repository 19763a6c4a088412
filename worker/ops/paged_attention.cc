#include "worker/ops/paged_attention.h"

#include <algorithm>
#include <cmath>
#include <tuple>
#include <vector>

#include "batch/work_sizes.h"
#include "common/math.h"
#include "worker/ops/gpu/launch.h"

namespace rankherd {

PagedAttention::PagedAttention(const PageTable& table, int64_t page_tokens, int64_t group,
                               std::optional<int64_t> window)
    : width_(table.pages.size(1)), page_tokens_(page_tokens), group_(group) {
  at::Tensor lengths = table.lengths;
  at::Tensor starts = table.pages * page_tokens;
  if (window) {
    const at::Tensor ends = lengths.cumsum(1, at::kInt);
    const at::Tensor later_tokens = ends.slice(1, -1) - ends;
    lengths = at::minimum(lengths, (*window - later_tokens).clamp_min(0));
    starts += table.lengths - lengths;
  }
  lengths_ = lengths.flatten().contiguous();
  starts_ = at::constant_pad_nd(starts.flatten(), {0, 1});
  if (starts_.is_cuda())
    query_bounds_ = at::arange(0, starts_.size(0) * group, group, starts_.options());
}

at::Tensor PagedAttention::AttendOnCpu(const at::Tensor& query, const CachedLayer& cache) const {
  const CpuKernels& kernels = *CpuKernelsFor(query);
  const int64_t rows = query.size(0);
  const int64_t kv_heads = cache.keys.size(0);
  const int64_t dim = query.size(2);
  at::Tensor out = at::empty(query.sizes(), query.options());
  const TensorRows from(query);
  const TensorRows to(out);
  const TensorRows all_keys(cache.keys.view({kv_heads, -1}));
  const TensorRows all_values(cache.values.view({kv_heads, -1}));
  const ThreadScratch scratch(group_ * (width_ * page_tokens_ + kWidestVector));
  // Rows vary fastest, because neighbouring rows share a prompt, whose pages then stay in the CPU's
  // cache.
  InParallel(kv_heads * rows, width_ * page_tokens_ * dim, [&](int64_t first, int64_t end) {
    for (int64_t item = first; item < end; ++item) {
      const int64_t kv_head = item / rows;
      const int64_t row = item % rows;
      const int64_t first_head = (row * kv_heads + kv_head) * group_;
      kernels.attend({.queries = from[first_head],
                      .keys = all_keys[kv_head],
                      .values = all_values[kv_head],
                      .out = to[first_head],
                      .starts = starts_.const_data_ptr<int32_t>() + row * width_,
                      .lengths = lengths_.const_data_ptr<int32_t>() + row * width_,
                      .page_count = width_,
                      .page_tokens = page_tokens_,
                      .heads = group_,
                      .dim = dim,
                      .scratch = scratch.own()});
    }
  });
  return out;
}

// The query heads that share a KV head act as the sequence of queries of each problem.
AttentionOutput PagedAttention::AttendEachByFlash(const at::Tensor& queries,
                                                  const CachedLayer& cache, int64_t first) const {
  const int64_t entries = queries.size(0) / group_;
  const auto found = at::_flash_attention_forward(
      queries, cache.keys.transpose(0, 1), cache.values.transpose(0, 1),
      query_bounds_.narrow(0, 0, entries + 1), starts_.narrow(0, first, entries + 1),
      /*max_q=*/std::max<int64_t>(2, group_), /*max_k=*/page_tokens_, /*dropout_p=*/0,
      /*is_causal=*/false, /*return_debug_mask=*/false, /*scale=*/{}, /*window_size_left=*/{},
      /*window_size_right=*/{}, /*seqused_k=*/lengths_.narrow(0, first, entries));
  return {std::get<0>(found), std::get<1>(found).t()};
}

AttentionOutput PagedAttention::AttendEachByCopy(const at::Tensor& queries,
                                                 const CachedLayer& cache, int64_t first) const {
  const int64_t entries = queries.size(0) / group_;
  const at::Tensor offsets = at::arange(page_tokens_, lengths_.options());
  const at::Tensor unused = offsets >= lengths_.narrow(0, first, entries).unsqueeze(1);
  const at::Tensor slots =
      (starts_.narrow(0, first, entries).unsqueeze(1) + offsets).masked_fill_(unused, 0).flatten();
  const auto copy = [&](const at::Tensor& all) {
    return all.index_select(1, slots).unflatten(1, {entries, -1}).to(at::kFloat);
  };
  // The scores are [kv_heads, entries, group, page tokens].
  const at::Tensor scores = queries.transpose(0, 1)
                                .unflatten(1, {entries, -1})
                                .to(at::kFloat)
                                .matmul(copy(cache.keys).transpose(2, 3))
                                .div_(std::sqrt(queries.size(2)))
                                .masked_fill_(unused.unsqueeze(1), -1e30);
  const at::Tensor output =
      scores.softmax(3).matmul(copy(cache.values).masked_fill_(unused.unsqueeze(2), 0));
  return {output.flatten(1, 2).transpose(0, 1), scores.logsumexp(3).flatten(1).t()};
}

at::Tensor PagedAttention::AttendAndMerge(const at::Tensor& queries, const CachedLayer& cache,
                                          int64_t first) const {
  // FlashAttention reads the cache in place, so the head size cannot be padded to suit it.
  const bool by_flash = SuitsCudaFlash(queries) && queries.size(2) % kCudaHeadMultiple == 0;
  const auto [parts, lse] =
      by_flash ? AttendEachByFlash(queries, cache, first) : AttendEachByCopy(queries, cache, first);
  const int64_t rows = queries.size(0) / group_ / width_;
  const at::Tensor lengths = lengths_.narrow(0, first, rows * width_);
  if (SuitsGpuKernels(queries)) {
    at::Tensor out = queries.new_empty({rows, group_ * queries.size(1), queries.size(2)});
    gpu::Launch(
        gpu::MergePages{gpu::Input(parts), gpu::Input(lse.unsqueeze(2)),
                        gpu::ListOf<int32_t>(lengths), static_cast<int>(width_), gpu::Output(out)},
        rows, out.size(1) * DivideUp(out.size(2), gpu::kPack));
    return out;
  }
  const at::Tensor shares = lse.unflatten(0, {rows, width_, group_})
                                .masked_fill(lengths.view({rows, width_, 1, 1}) == 0, -INFINITY)
                                .softmax(1);
  return (parts.unflatten(0, {rows, width_, group_}) * shares.unsqueeze(4))
      .sum(1)
      .transpose(1, 2)
      .flatten(1, 2)
      .to(queries.scalar_type());
}

at::Tensor PagedAttention::Attend(const at::Tensor& query, const CachedLayer& cache) const {
  if (CpuKernelsFor(query) != nullptr) return AttendOnCpu(query.contiguous(), cache);
  const int64_t at_once = std::max<int64_t>(1, kMaxPageVisits / width_);
  std::vector<at::Tensor> parts;
  for (int64_t row = 0; row < query.size(0); row += at_once) {
    parts.push_back(AttendAndMerge(
        QueriesForPages(query.slice(0, row, row + at_once), cache.keys.size(0), width_), cache,
        row * width_));
  }
  return parts.size() == 1 ? parts.front() : at::cat(parts);
}

at::Tensor PagedAttention::StoreAndAttend(const ProjectedHeads& heads, const CachedLayer& cache,
                                          const at::Tensor& slots) const {
  if (CpuKernelsFor(heads.qkv) != nullptr || lengths_.size(0) > kMaxPageVisits)
    return Attend(heads.RotateAndStore(cache, slots).query, cache);
  return AttendAndMerge(heads.RotateForPages(cache, slots, width_), cache, /*first=*/0);
}

}  // namespace rankherd
