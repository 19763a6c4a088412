#include "worker/ops/rows.h"

#include <algorithm>
#include <cstring>

#include "common/math.h"
#include "worker/ops/gpu/launch.h"

namespace rankherd {
namespace {

// RowMover collects the moves of one launch.
class RowMover {
 public:
  explicit RowMover(bool adds) : kernel_{.moves = {}, .adds = adds} {}

  void Add(const at::Tensor& from, const at::Tensor& to, const at::Tensor& rows) {
    const auto with_heads = [](const at::Tensor& x) { return x.dim() == 2 ? x.unsqueeze(2) : x; };
    gpu::MoveRows::Move& move = kernel_.moves.at(count_++);
    move = {gpu::Input(with_heads(from)), gpu::Output(with_heads(to)), gpu::ListOf<int64_t>(rows)};
    blocks_ += kernel_.adds ? move.from.rows : move.to.rows;
    move.end = blocks_;
    work_ = std::max(work_, move.to.heads * gpu::PacksIn(move.to.width));
  }

  void Launch() const { gpu::Launch(kernel_, blocks_, work_); }

 private:
  gpu::MoveRows kernel_;
  size_t count_ = 0;
  int blocks_ = 0;
  int work_ = 0;
};

at::Tensor RowsAt(const at::Tensor& from, const at::Tensor& rows) {
  if (from.dim() == 2 || !from.is_cpu()) return from.index_select(0, rows);
  // On the CPU, index_select is slow for a source that is not contiguous, such as the KV cache.
  at::Tensor taken = from.new_empty({rows.size(0), from.size(1), from.size(2)});
  const int64_t heads = from.size(1);
  const int64_t* listed = rows.const_data_ptr<int64_t>();
  const TensorRows source(from);
  const TensorRows to(taken);
  ForEachRow(to, [&, bytes = to.width() * from.element_size()](int64_t row) {
    std::memcpy(to[row], source[listed[row / heads] * heads + row % heads], bytes);
  });
  return taken;
}

}  // namespace

void AddColumnSums(const at::Tensor& sum, const at::Tensor& terms) {
  if (!SuitsGpuKernels(terms)) {
    sum.add_(terms.sum(0, /*keepdim=*/false, at::kFloat));
    return;
  }
  constexpr int kColumns = gpu::ColumnSums::kColumns;
  const at::Tensor dense = WithDenseRows(terms);
  gpu::Launch(gpu::ColumnSums{gpu::Input(dense), gpu::Output(sum)},
              DivideUp(terms.size(1), kColumns), terms.size(0));
}

std::vector<at::Tensor> GatherRows(const std::vector<RowGather>& gathers) {
  const bool by_kernel = SuitsGpuKernels(gathers.front().from);
  RowMover mover(/*adds=*/false);
  std::vector<at::Tensor> results;
  for (const auto& [from, rows, repeats] : gathers) {
    if (!rows.defined() && repeats == 1) {
      results.push_back(from);
    } else if (by_kernel) {
      const int64_t count = (rows.defined() ? rows : from).size(0);
      const int64_t heads = from.size(1) * repeats;
      results.push_back(from.dim() == 2 ? from.new_empty({heads, count}).t()
                                        : from.new_empty({count, heads, from.size(2)}));
      mover.Add(from, results.back(), rows);
    } else {
      const at::Tensor taken = rows.defined() ? RowsAt(from, rows) : from;
      results.push_back(repeats == 1 ? taken : taken.repeat_interleave(repeats, 1));
    }
  }
  mover.Launch();
  return results;
}

void AddToRows(const std::vector<RowScatter>& scatters) {
  RowMover mover(/*adds=*/true);
  for (const auto& [to, rows, from] : scatters) {
    if (SuitsGpuKernels(to)) {
      mover.Add(from, to, rows);
    } else {
      to.index_add_(0, rows, from);
    }
  }
  mover.Launch();
}

}  // namespace rankherd
