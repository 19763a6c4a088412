#include "worker/ops/matmul.h"

#include <ATen/Parallel.h>

#include "common/math.h"
#include "sharding/slice.h"
#include "worker/ops/dispatch.h"
#include "worker/ops/rows.h"

namespace rankherd {
namespace {

// With more rows than this, a CPU's native bf16 instructions are faster than the skinny kernel,
// which computes in fp32.
constexpr int64_t kMaxSkinnyRowsWithBf16 = 16;
// Packing the operands does not pay off for a matmul with fewer multiplications than this.
constexpr int64_t kLeastWorkForBlocks = 1 << 24;

bool IsBf16OnGpu(const at::Tensor& x) { return x.is_cuda() && x.scalar_type() == at::kBFloat16; }

bool IsSkinny(const at::Tensor& x, const at::Tensor& weight) {
  const bool has_faster = x.scalar_type() == at::kBFloat16 && ThisProcessor().has_bf16;
  return x.size(0) <= (has_faster ? kMaxSkinnyRowsWithBf16 : kMaxSkinnyRows) && x.numel() > 0 &&
         x.is_contiguous() && weight.is_contiguous();
}

at::Tensor MatmulSkinny(const CpuKernels& kernels, const at::Tensor& x, const at::Tensor& weight) {
  const int64_t rows = x.size(0);
  const int64_t depth = x.size(1);
  const int64_t columns = weight.size(0);
  at::Tensor out = at::empty({rows, columns}, x.options());
  const TensorRows weights(weight);
  const ThreadScratch scratch(RoundUp(rows + kSkinnyColumns, kWidestVector) *
                              RoundUp(depth, kWidestVector));
  InParallel(
      DivideUp(columns, kSkinnyColumns), depth * kSkinnyColumns, [&](int64_t from, int64_t to) {
        const int64_t first = from * kSkinnyColumns;
        kernels.matmul({.x = x.const_data_ptr(),
                        .weight = weights[first],
                        .out = static_cast<std::byte*>(out.data_ptr()) + first * out.element_size(),
                        .rows = rows,
                        .columns = std::min(columns, to * kSkinnyColumns) - first,
                        .depth = depth,
                        .out_stride = columns,
                        .scratch = scratch.own()});
      });
  return out;
}

bool SuitsBlocks(const at::Tensor& left, const at::Tensor& right) {
  const auto is_dense = [](const at::Tensor& x) { return x.stride(0) == 1 || x.stride(1) == 1; };
  return ThisProcessor().prefers_own_matmul && CpuKernelsFor(left) != nullptr &&
         left.scalar_type() == at::kFloat && is_dense(left) && is_dense(right) &&
         left.numel() * right.size(1) >= kLeastWorkForBlocks;
}

StridedMatrix AsStrided(const at::Tensor& x) {
  const bool is_transposed = x.stride(1) != 1;
  return {x.const_data_ptr<float>(), x.stride(is_transposed ? 1 : 0), is_transposed};
}

// Each thread computes tiles of `out`, and packs the parts of the operands that those need.
void MatmulInBlocks(const at::Tensor& out, const at::Tensor& left, const at::Tensor& right,
                    bool adds) {
  constexpr int64_t kMostCopiedRows = 768;
  const int64_t rows = out.size(0);
  const int64_t columns = out.size(1);
  const int64_t threads = at::get_num_threads();
  const bool copies_left = left.stride(1) != 1;
  // Tiles side by side repeat the copying of a transposed left operand. Tiles above each other
  // repeat the packing of the right one.
  const int64_t least_down = copies_left ? DivideUp(rows, kMostCopiedRows) : 1;
  int64_t down = RoundUp(least_down, threads);
  int64_t across = 1;
  const auto cost = [&](int64_t d, int64_t a) {
    return d * columns + a * rows / (copies_left ? 1 : 8);
  };
  for (int64_t a = 2; a <= threads; ++a) {
    const int64_t d = RoundUp(least_down, std::max<int64_t>(1, threads / a));
    if (threads % a == 0 && cost(d, a) < cost(down, across))
      std::tie(down, across) = std::pair(d, a);
  }
  const int64_t height = RoundUp(DivideUp(rows, down), 6);
  const int64_t width = RoundUp(DivideUp(columns, across), kWidestVector);
  const ThreadScratch scratch(kMatmulBlockFloats + (copies_left ? height * kMatmulLeftStride : 0));
  at::parallel_for(0, down * across, 1, [&](int64_t first, int64_t end) {
    for (int64_t tile = first; tile < end; ++tile) {
      const int64_t row = tile / across * height;
      const int64_t column = tile % across * width;
      if (row >= rows || column >= columns) continue;
      CpuKernelsFor(left)->matmul_in_blocks(
          {.left = AsStrided(left).From(row, 0),
           .right = AsStrided(right).From(0, column),
           .out = out.data_ptr<float>() + row * out.stride(0) + column,
           .rows = std::min(height, rows - row),
           .columns = std::min(width, columns - column),
           .depth = left.size(1),
           .out_stride = out.stride(0),
           .adds = adds,
           .scratch = scratch.own()});
    }
  });
}

at::Tensor MatmulTransposed(const at::Tensor& x, const at::Tensor& weight) {
  if (const CpuKernels* kernels = CpuKernelsFor(x); kernels != nullptr && IsSkinny(x, weight))
    return MatmulSkinny(*kernels, x, weight);
  if (!SuitsBlocks(x, weight.t())) return x.mm(weight.t());
  at::Tensor out = at::empty({x.size(0), weight.size(0)}, x.options());
  MatmulInBlocks(out, x, weight.t(), /*adds=*/false);
  return out;
}

}  // namespace

at::Tensor Matmul(const at::Tensor& left, const at::Tensor& right) {
  return MatmulTransposed(left, right.t());
}

at::Tensor MatmulToFp32(const at::Tensor& left, const at::Tensor& right) {
  return IsBf16OnGpu(left) ? at::mm(left, right, at::kFloat) : Matmul(left, right).to(at::kFloat);
}

void AddMatmul(const at::Tensor& sum, const at::Tensor& left, const at::Tensor& right) {
  if (IsBf16OnGpu(left)) {
    at::Tensor out = sum;
    at::addmm_out(out, sum, left, right, at::kFloat);
    return;
  }
  if (SuitsBlocks(left, right) && sum.stride(1) == 1) {
    MatmulInBlocks(sum, left, right, /*adds=*/true);
  } else if (left.scalar_type() == at::kFloat) {
    sum.addmm_(left, right);
  } else {
    sum.add_(Matmul(left, right));
  }
}

at::Tensor Linear(const Operand& x, const at::Tensor& weight, const at::Tensor& bias,
                  const Adapter& adapter) {
  const at::Tensor matrix = Detached(weight);
  at::Tensor product;
  if (bias.defined() && !matrix.is_cpu()) {
    product = at::linear(Detached(x.value), matrix, Detached(bias));
  } else {
    product = MatmulTransposed(Detached(x.value), matrix);
    if (bias.defined()) product.add_(Detached(bias));
  }
  const at::Tensor activations =
      adapter.defined() ? adapter.AddTo(product, Detached(x.value)) : at::Tensor();
  std::vector inputs = {x.value, weight};
  if (bias.defined()) inputs.push_back(bias);
  // The pullback captures `weight` without detaching it, because it needs `weight.grad()`.
  const auto pullback = [recompute = x.recompute, weight, adapter, activations,
                         bias](const at::Tensor& gradient) {
    std::vector found = {Matmul(gradient, Detached(weight)), at::Tensor()};
    if (weight.requires_grad()) AddMatmul(weight.grad(), gradient.t(), recompute());
    if (adapter.defined()) adapter.Backward(gradient, recompute(), activations, found[0]);
    if (bias.defined()) found.emplace_back();
    if (GradientOf(bias).defined()) AddColumnSums(bias.grad(), gradient);
    return found;
  };
  return WithPullback(product, inputs, pullback);
}

}  // namespace rankherd
