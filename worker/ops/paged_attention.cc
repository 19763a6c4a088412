#include "worker/ops/paged_attention.h"

#include <algorithm>
#include <cmath>
#include <tuple>
#include <vector>

#include "batch/work_sizes.h"
#include "common/math.h"
#include "sharding/slice.h"
#include "worker/ops/attention.h"
#include "worker/ops/dispatch.h"

namespace rankherd {
namespace {

at::Tensor AttendByKernel(const CpuKernels& kernels, const at::Tensor& query,
                          const at::Tensor& keys, const at::Tensor& values,
                          const PageTable& table) {
  const int64_t rows = query.size(0);
  const int64_t kv_heads = keys.size(0);
  const int64_t heads = query.size(1) / kv_heads;
  const int64_t width = table.pages.size(1);
  const int64_t page_tokens = keys.size(2);
  const int64_t dim = keys.size(3);
  at::Tensor out = at::empty(query.sizes(), query.options());
  const TensorRows from(query);
  const TensorRows to(out);
  const TensorRows all_keys(keys.view({kv_heads, -1}));
  const TensorRows all_values(values.view({kv_heads, -1}));
  const ThreadScratch scratch(heads * (width * page_tokens + kWidestVector));
  // Rows vary fastest, because neighbouring rows share a prompt, whose pages then stay in the CPU's
  // cache.
  InParallel(kv_heads * rows, width * page_tokens * dim, [&](int64_t first, int64_t end) {
    for (int64_t item = first; item < end; ++item) {
      const int64_t kv_head = item / rows;
      const int64_t row = item % rows;
      const int64_t first_head = (row * kv_heads + kv_head) * heads;
      kernels.attend({.queries = from[first_head],
                      .keys = all_keys[kv_head],
                      .values = all_values[kv_head],
                      .out = to[first_head],
                      .pages = table.pages.const_data_ptr<int32_t>() + row * width,
                      .lengths = table.lengths.const_data_ptr<int32_t>() + row * width,
                      .page_count = width,
                      .page_tokens = page_tokens,
                      .heads = heads,
                      .dim = dim,
                      .scratch = scratch.own()});
    }
  });
  return out;
}

// Attends to each entry of the page table as a separate attention problem. The query heads that
// share a KV head (a GQA group) act as the problem's sequence of queries, so `queries` is [entries,
// heads per KV head, kv_heads, dim].
AttentionOutput AttendEachPageByFlash(const at::Tensor& queries, const at::Tensor& keys,
                                      const at::Tensor& values, const PageTable& table) {
  const int64_t heads = queries.size(1);
  const auto by_token = [](const at::Tensor& x) { return x.flatten(1, 2).transpose(0, 1); };
  // Each problem's keys start at its page's first slot, and `seqused_k` gives their number.
  const auto found = at::_flash_attention_forward(
      queries.flatten(0, 1), by_token(keys), by_token(values),
      at::arange(queries.size(0) + 1, table.pages.options()) * heads,
      at::constant_pad_nd(table.pages.flatten() * keys.size(2), {0, 1}),
      /*max_q=*/std::max<int64_t>(2, heads), /*max_k=*/keys.size(2), /*dropout_p=*/0,
      /*is_causal=*/false, /*return_debug_mask=*/false, /*scale=*/{}, /*window_size_left=*/{},
      /*window_size_right=*/{}, /*seqused_k=*/table.lengths.flatten());
  return {std::get<0>(found).view(queries.sizes()),
          std::get<1>(found).t().unflatten(0, {-1, heads})};
}

AttentionOutput AttendEachPageByCopy(const at::Tensor& queries, const at::Tensor& keys,
                                     const at::Tensor& values, const PageTable& table) {
  const at::Tensor unused =  // [entries, page tokens]
      at::arange(keys.size(2), table.lengths.options()) >= table.lengths.view({-1, 1});
  const auto copy = [&](const at::Tensor& cache) {
    return cache.index_select(1, table.pages.flatten()).to(at::kFloat);
  };
  // The scores are [kv_heads, entries, heads per KV head, page tokens].
  const at::Tensor scores = queries.permute({2, 0, 1, 3})
                                .to(at::kFloat)
                                .matmul(copy(keys).transpose(2, 3))
                                .div_(std::sqrt(keys.size(3)))
                                .masked_fill_(unused.unsqueeze(1), -1e30);
  const at::Tensor output =
      scores.softmax(3).matmul(copy(values).masked_fill_(unused.unsqueeze(2), 0));
  return {output.permute({1, 2, 0, 3}), scores.logsumexp(3).permute({1, 2, 0})};
}

// Attends to each page separately, and merges a row's results by log-sum-exp, as Flash-Decoding
// does.
at::Tensor AttendAndMergePages(const at::Tensor& query, const at::Tensor& keys,
                               const at::Tensor& values, const PageTable& table) {
  // FlashAttention reads the cache in place, so the head size cannot be padded to suit it.
  const bool by_flash = SuitsCudaFlash(query) && query.size(2) % kCudaHeadMultiple == 0;
  const at::Tensor queries = query.unflatten(1, {keys.size(0), -1})
                                 .transpose(1, 2)
                                 .unsqueeze(1)
                                 .expand({-1, table.pages.size(1), -1, -1, -1})
                                 .contiguous()
                                 .flatten(0, 1);
  const AttentionOutput per_page =
      (by_flash ? AttendEachPageByFlash : AttendEachPageByCopy)(queries, keys, values, table);
  const at::Tensor shares = per_page.lse.masked_fill(table.lengths.view({-1, 1, 1}) == 0, -INFINITY)
                                .unflatten(0, table.pages.sizes())
                                .softmax(1);
  return (per_page.output.unflatten(0, table.pages.sizes()) * shares.unsqueeze(4))
      .sum(1)
      .transpose(1, 2)
      .flatten(1, 2)
      .to(query.scalar_type());
}

}  // namespace

at::Tensor AttendToPages(const at::Tensor& query, const at::Tensor& keys, const at::Tensor& values,
                         const PageTable& table) {
  if (const CpuKernels* kernels = CpuKernelsFor(query))
    return AttendByKernel(*kernels, query.contiguous(), keys, values, table);
  const int64_t at_once = std::max<int64_t>(1, kMaxPageVisits / table.pages.size(1));
  if (query.size(0) <= at_once) return AttendAndMergePages(query, keys, values, table);
  std::vector<at::Tensor> parts(DivideUp(query.size(0), at_once));
  for (int64_t part = 0; part < std::ssize(parts); ++part) {
    const auto rows = [&](const at::Tensor& x) {
      return x.slice(0, part * at_once, (part + 1) * at_once);
    };
    parts[part] =
        AttendAndMergePages(rows(query), keys, values, {rows(table.pages), rows(table.lengths)});
  }
  return at::cat(parts);
}

}  // namespace rankherd
