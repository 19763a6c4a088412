#include "worker/ops/matmul.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include "common/math.h"
#include "sharding/slice.h"
#include "worker/ops/dispatch.h"

namespace rankherd {
namespace {

// With more rows than this, a CPU's native bf16 instructions are faster than the skinny kernel,
// which computes in fp32.
constexpr int64_t kMaxSkinnyRowsWithBf16 = 16;
// oneDNN generates code for each new shape, which does not pay off for a matmul with fewer
// multiplications than this.
constexpr int64_t kLeastWorkForOneDnn = 1 << 24;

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
  const ThreadScratch scratch(RoundUp(rows + kWidestVector, kWidestVector) *
                              RoundUp(depth, kWidestVector));
  InParallel(
      DivideUp(columns, kWidestVector), depth * kWidestVector, [&](int64_t from, int64_t to) {
        const int64_t first = from * kWidestVector;
        kernels.matmul({.x = x.const_data_ptr(),
                        .weight = weights[first],
                        .out = static_cast<std::byte*>(out.data_ptr()) + first * out.element_size(),
                        .rows = rows,
                        .columns = std::min(columns, to * kWidestVector) - first,
                        .depth = depth,
                        .out_stride = columns,
                        .scratch = scratch.own()});
      });
  return out;
}

bool SuitsOneDnn(const at::Tensor& left, int64_t columns) {
  return ThisProcessor().prefers_onednn && left.is_cpu() && left.scalar_type() == at::kFloat &&
         left.numel() * columns >= kLeastWorkForOneDnn;
}

// Returns x * transpose(weight). The operator below is the only way to reach LibTorch's oneDNN with
// plain fp32 tensors.
at::Tensor MatmulByOneDnn(const at::Tensor& x, const at::Tensor& weight) {
  static const c10::OperatorHandle linear =
      c10::Dispatcher::singleton().findSchemaOrThrow("mkldnn::_linear_pointwise", "");
  std::vector<c10::IValue> stack = {
      x, weight, /*bias=*/{}, "none", c10::List<std::optional<at::Scalar>>(), {}};
  linear.callBoxed(stack);
  return stack.front().toTensor();
}

at::Tensor MatmulTransposed(const at::Tensor& x, const at::Tensor& weight) {
  if (const CpuKernels* kernels = CpuKernelsFor(x); kernels != nullptr && IsSkinny(x, weight))
    return MatmulSkinny(*kernels, x, weight);
  return SuitsOneDnn(x, weight.size(0)) ? MatmulByOneDnn(x, weight) : x.mm(weight.t());
}

// Calls `visit` for each run that is not empty, with the run's rows of `x` and `y`, and its matrix
// in `matrices`.
void ForEachRun(
    const std::vector<int64_t>& runs, const at::Tensor& x, const at::Tensor& y,
    const at::Tensor& matrices,
    absl::FunctionRef<void(const at::Tensor&, const at::Tensor&, const at::Tensor&)> visit) {
  const int64_t height = matrices.size(0) / std::ssize(runs);
  int64_t first = 0;
  for (int64_t run = 0; run < std::ssize(runs); first += runs[run++]) {
    if (runs[run] == 0) continue;
    visit(x.narrow(0, first, runs[run]), y.narrow(0, first, runs[run]),
          matrices.narrow(0, run * height, height));
  }
}

// Returns whether at::_grouped_mm can be used. It takes one kernel launch for all runs, which
// matters because decoding is bound by launches. Only a GPU has a kernel for it, and that kernel
// needs bf16 and rows that are aligned to 16 bytes.
bool SuitsGroupedGemm(const at::Tensor& x, int64_t columns) {
  return CpuKernelsFor(x) == nullptr && x.scalar_type() == at::kBFloat16 && x.numel() > 0 &&
         x.is_contiguous() && x.storage_offset() % 8 == 0 && x.size(1) % 8 == 0 && columns % 8 == 0;
}

at::Tensor GroupedMatmul(const at::Tensor& x, const at::Tensor& weights,
                         const std::vector<int64_t>& runs) {
  const int64_t columns = weights.size(0) / std::ssize(runs);
  if (SuitsGroupedGemm(x, columns)) {
    const at::Tensor ends = at::tensor(runs).cumsum(0, at::kInt);
    return at::_grouped_mm(x, weights.unflatten(0, {-1, columns}).transpose(1, 2),
                           ends.to(x.device(), /*non_blocking=*/true));
  }
  at::Tensor product = at::empty({x.size(0), columns}, x.options());
  ForEachRun(runs, x, product, weights,
             [](const at::Tensor& from, const at::Tensor& to, const at::Tensor& matrix) {
               to.copy_(MatmulTransposed(from, matrix));
             });
  return product;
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
  const bool by_onednn = SuitsOneDnn(left, right.size(1));
  if (left.scalar_type() == at::kFloat && !by_onednn) {
    sum.addmm_(left, right);
    return;
  }
  // oneDNN copies a transposed left operand, so it gets a slice at a time to bound that copy.
  const int64_t rows = by_onednn ? 4096 : sum.size(0);
  for (int64_t first = 0; first < sum.size(0); first += rows)
    sum.slice(0, first, first + rows).add_(Matmul(left.slice(0, first, first + rows), right));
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
    if (bias.defined()) found.push_back(bias.requires_grad() ? gradient.sum(0) : at::Tensor());
    return found;
  };
  return WithPullback(product, inputs, pullback);
}

at::Tensor GroupedLinear(const Operand& x, const at::Tensor& weights,
                         const std::vector<int64_t>& runs) {
  const at::Tensor product = GroupedMatmul(Detached(x.value), Detached(weights), runs);
  // Backward goes one run at a time, even on a GPU. With empty runs, the grouped kernel's backward
  // is reported to hang or to leave garbage (pytorch/pytorch 152668 and 172439).
  const auto pullback = [recompute = x.recompute, weights, runs](const at::Tensor& gradient) {
    const at::Tensor found = at::empty({gradient.size(0), weights.size(1)}, gradient.options());
    ForEachRun(runs, gradient, found, Detached(weights),
               [](const at::Tensor& from, const at::Tensor& to, const at::Tensor& matrix) {
                 to.copy_(Matmul(from, matrix));
               });
    if (!weights.requires_grad()) return std::vector{found, at::Tensor()};
    ForEachRun(runs, gradient, recompute(), weights.grad(),
               [](const at::Tensor& of_output, const at::Tensor& input, const at::Tensor& sum) {
                 AddMatmul(sum, of_output.t(), input);
               });
    return std::vector{found, at::Tensor()};
  };
  return WithPullback(product, {x.value, weights}, pullback);
}

}  // namespace rankherd
