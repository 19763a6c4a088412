#include "worker/ops/product.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include "plan/slice.h"
#include "worker/ops/dispatch.h"
#include "worker/ops/pullback.h"

namespace rankherd {
namespace {

// Beyond that, a processor's bf16 instructions outrun the kernel's fp32 ones.
constexpr int64_t kMaxSkinnyRowsWithBf16 = 16;
// oneDNN generates code for each new shape, which a small product never repays.
constexpr int64_t kLeastWorkForOneDnn = 1 << 24;

bool IsSkinny(const at::Tensor& x, const at::Tensor& weight) {
  const bool has_faster = x.scalar_type() == at::kBFloat16 && ThisProcessor().has_bf16;
  return x.size(0) <= (has_faster ? kMaxSkinnyRowsWithBf16 : kMaxSkinnyRows) && x.numel() > 0 &&
         x.is_contiguous() && weight.is_contiguous();
}

at::Tensor MultiplySkinny(const CpuKernels& kernels, const at::Tensor& x, const at::Tensor& weight) {
  const int64_t rows = x.size(0);
  const int64_t depth = x.size(1);
  const int64_t columns = weight.size(0);
  at::Tensor out = at::empty({rows, columns}, x.options());
  const TensorRows weights(weight);
  const ThreadScratch scratch(RoundUp(rows + kWidestVector, kWidestVector) *
                              RoundUp(depth, kWidestVector));
  InParallel(DivideUp(columns, kWidestVector), depth * kWidestVector, [&](int64_t from, int64_t to) {
    const int64_t first = from * kWidestVector;
    kernels.multiply({.x = x.const_data_ptr(),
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

bool SuitsOneDnn(const at::Tensor& left, const at::Tensor& right) {
  return ThisProcessor().prefers_onednn && left.is_cpu() && left.scalar_type() == at::kFloat &&
         left.numel() * right.size(1) >= kLeastWorkForOneDnn;
}

// This operator is LibTorch's only way to its oneDNN for plain fp32 tensors.
at::Tensor MultiplyByOneDnn(const at::Tensor& x, const at::Tensor& weight) {
  static const c10::OperatorHandle linear =
      c10::Dispatcher::singleton().findSchemaOrThrow("mkldnn::_linear_pointwise", "");
  std::vector<c10::IValue> stack = {x,      weight, /*bias=*/{},
                                    "none", c10::List<std::optional<at::Scalar>>(), {}};
  linear.callBoxed(stack);
  return stack.front().toTensor();
}

}  // namespace

at::Tensor Multiply(const at::Tensor& left, const at::Tensor& right) {
  const at::Tensor weight = right.t();
  if (const CpuKernels* kernels = CpuKernelsFor(left); kernels != nullptr && IsSkinny(left, weight))
    return MultiplySkinny(*kernels, left, weight);
  return SuitsOneDnn(left, right) ? MultiplyByOneDnn(left, weight) : left.mm(right);
}

void AddProduct(const at::Tensor& sum, const at::Tensor& left, const at::Tensor& right) {
  if (left.scalar_type() == at::kFloat && !SuitsOneDnn(left, right)) {
    sum.addmm_(left, right);
    return;
  }
  // oneDNN copies a transposed left factor, so it gets that a part at a time.
  const int64_t rows = SuitsOneDnn(left, right) ? 4096 : sum.size(0);
  for (int64_t first = 0; first < sum.size(0); first += rows)
    sum.slice(0, first, first + rows).add_(Multiply(left.slice(0, first, first + rows), right));
}

at::Tensor Linear(const Operand& x, const at::Tensor& weight, const at::Tensor& bias) {
  const at::Tensor matrix = weight.detach();
  at::Tensor product;
  if (bias.defined() && !matrix.is_cpu()) {
    product = at::linear(x.value.detach(), matrix, bias.detach());
  } else {
    product = Multiply(x.value.detach(), matrix.t());
    if (bias.defined()) product.add_(bias.detach());
  }
  std::vector inputs = {x.value, weight};
  if (bias.defined()) inputs.push_back(bias);
  const auto pullback = [again = x.again, weight, has_bias = bias.defined()](const at::Tensor& gradient) {
    std::vector found = {Multiply(gradient, weight.detach()), at::Tensor()};
    if (weight.grad().defined()) {
      AddProduct(weight.grad(), gradient.t(), again());
    } else {
      found.back() = Multiply(gradient.t(), again());
    }
    if (has_bias) found.push_back(gradient.sum(0));
    return found;
  };
  return WithPullback(product, inputs, pullback);
}

}  // namespace rankherd
