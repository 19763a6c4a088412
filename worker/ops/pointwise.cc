#include "worker/ops/pointwise.h"

#include "common/math.h"
#include "sharding/slice.h"
#include "worker/ops/dispatch.h"
#include "worker/ops/pullback.h"

namespace rankherd {
namespace {

at::Tensor EmptyAs(const at::Tensor& x) { return at::empty(x.sizes(), x.options()); }

// Makes the last axis contiguous. The CPU kernels need that, and autograd may pass a gradient with
// any strides.
at::Tensor WithDenseRows(const at::Tensor& x) { return x.stride(-1) == 1 ? x : x.contiguous(); }

at::Tensor NormValue(const at::Tensor& x, const at::Tensor& weight, double eps) {
  const CpuKernels* kernels = CpuKernelsFor(x);
  if (kernels == nullptr) return at::rms_norm(x, {x.size(-1)}, weight, eps);
  at::Tensor out = EmptyAs(x);
  const TensorRows from(x);
  const TensorRows to(out);
  const void* weights = weight.const_data_ptr();
  ForEachRow(from, [&](int64_t row) {
    kernels->norm(from[row], weights, static_cast<float>(eps), from.width(), to[row]);
  });
  return out;
}

std::vector<at::Tensor> NormGradients(const CpuKernels& kernels, const at::Tensor& x,
                                      const at::Tensor& weight, double eps,
                                      const at::Tensor& gradient) {
  // The weight's gradient is summed in fixed bands of rows, so that the result has the same bits
  // with any number of threads.
  constexpr int64_t kBand = 64;
  const at::Tensor x_gradient = EmptyAs(x);
  const TensorRows inputs(x);
  const TensorRows from(gradient);
  const TensorRows to(x_gradient);
  const at::Tensor by_band = at::zeros({DivideUp(to.count(), kBand), to.width()}, at::kFloat);
  const TensorRows bands(by_band);
  InParallel(bands.count(), kBand * to.width(), [&](int64_t first, int64_t end) {
    for (int64_t row = first * kBand; row < std::min(end * kBand, to.count()); ++row) {
      kernels.norm_backward(inputs[row], weight.const_data_ptr(), from[row],
                            static_cast<float>(eps), to.width(), to[row],
                            static_cast<float*>(bands[row / kBand]));
    }
  });
  return {x_gradient, by_band.sum(0).to(weight.scalar_type())};
}

at::Tensor SwigluValue(const at::Tensor& gate_up) {
  const int64_t width = gate_up.size(1) / 2;
  const CpuKernels* kernels = CpuKernelsFor(gate_up);
  if (kernels == nullptr) return at::silu(gate_up.slice(1, 0, width)).mul_(gate_up.slice(1, width));
  at::Tensor out = at::empty({gate_up.size(0), width}, gate_up.options());
  const TensorRows from(gate_up);
  const TensorRows to(out);
  ForEachRow(from, [&](int64_t row) { kernels->swiglu(from[row], width, to[row]); });
  return out;
}

at::Tensor SwigluGradient(const at::Tensor& gate_up, const at::Tensor& gradient) {
  at::Tensor out = EmptyAs(gate_up);
  if (const CpuKernels* kernels = CpuKernelsFor(gate_up)) {
    const TensorRows inputs(gate_up);
    const TensorRows from(gradient);
    const TensorRows to(out);
    ForEachRow(to, [&](int64_t row) {
      kernels->swiglu_backward(inputs[row], from[row], from.width(), to[row]);
    });
    return out;
  }
  const std::vector<at::Tensor> inputs = gate_up.chunk(2, 1);
  std::vector<at::Tensor> halves = out.chunk(2, 1);
  at::silu_backward_out(halves[0], gradient * inputs[1], inputs[0]);
  at::mul_out(halves[1], gradient, at::silu(inputs[0]));
  return out;
}

at::Tensor ApplyRope(const at::Tensor& x, const Rotation& rotation, float direction) {
  const CpuKernels* kernels = CpuKernelsFor(x);
  if (kernels == nullptr)
    return at::addcmul(x * rotation.cos, x.roll(x.size(2) / 2, 2), rotation.sin, direction);
  at::Tensor out = EmptyAs(x);
  const int64_t heads = x.size(1);
  const TensorRows from(x);
  const TensorRows to(out);
  const TensorRows cos(rotation.cos);
  const TensorRows sin(rotation.sin);
  ForEachRow(from, [&](int64_t row) {
    kernels->rotate(from[row], cos[row / heads], sin[row / heads], direction, to.width(), to[row]);
  });
  return out;
}

}  // namespace

Operand RmsNorm(const at::Tensor& x, const at::Tensor& weight, double eps) {
  const auto recompute = [x = Detached(x), weight = Detached(weight), eps] {
    return NormValue(x, weight, eps);
  };
  const CpuKernels* kernels = CpuKernelsFor(x);
  if (kernels == nullptr) return {NormValue(x, weight, eps), recompute};
  const auto pullback = [kernels, x = Detached(x), weight = Detached(weight),
                         eps](const at::Tensor& gradient) {
    return NormGradients(*kernels, x, weight, eps, WithDenseRows(gradient));
  };
  return {WithPullback(recompute(), {x, weight}, pullback), recompute};
}

Operand Swiglu(const at::Tensor& gate_up) {
  const at::Tensor kept = Detached(gate_up);
  const auto recompute = [kept] { return SwigluValue(kept); };
  const auto pullback = [kept](const at::Tensor& gradient) {
    return std::vector{SwigluGradient(kept, WithDenseRows(gradient))};
  };
  return {WithPullback(recompute(), {gate_up}, pullback), recompute};
}

at::Tensor Rotation::Apply(const at::Tensor& x) const {
  return WithPullback(ApplyRope(Detached(x), *this, 1), {x}, [*this](const at::Tensor& gradient) {
    return std::vector{ApplyRope(WithDenseRows(gradient), *this, -1)};
  });
}

}  // namespace rankherd
