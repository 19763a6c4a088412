#include "worker/ops/pointwise.h"

#include "common/math.h"
#include "worker/ops/gpu/launch.h"
#include "worker/ops/pullback.h"
#include "worker/ops/rows.h"

namespace rankherd {
namespace {

at::Tensor SwigluValue(const at::Tensor& gate_up) {
  const int64_t width = gate_up.size(1) / 2;
  at::Tensor out = at::empty({gate_up.size(0), width}, gate_up.options());
  if (SuitsGpuKernels(gate_up)) {
    gpu::Launch(gpu::SwigluForward{gpu::Input(gate_up), gpu::Output(out)}, out.size(0),
                DivideUp(width, gpu::kPack));
  } else if (const CpuKernels* kernels = CpuKernelsFor(gate_up)) {
    const TensorRows from(gate_up);
    const TensorRows to(out);
    ForEachRow(from, [&](int64_t row) { kernels->swiglu(from[row], width, to[row]); });
  } else {
    at::silu_out(out, gate_up.slice(1, 0, width)).mul_(gate_up.slice(1, width));
  }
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

at::Tensor SwigluGradient(const at::Tensor& gate_up, const at::Tensor& gradient) {
  const at::Tensor given = WithDenseRows(gradient);
  at::Tensor out = EmptyAs(gate_up);
  if (SuitsGpuKernels(gate_up)) {
    gpu::Launch(gpu::SwigluBackward{gpu::Input(gate_up), gpu::Input(given), gpu::Output(out)},
                out.size(0), DivideUp(given.size(1), gpu::kPack));
  } else if (const CpuKernels* kernels = CpuKernelsFor(gate_up)) {
    const TensorRows inputs(gate_up);
    const TensorRows from(given);
    const TensorRows to(out);
    ForEachRow(to, [&](int64_t row) {
      kernels->swiglu_backward(inputs[row], from[row], from.width(), to[row]);
    });
  } else {
    const std::vector<at::Tensor> inputs = gate_up.chunk(2, 1);
    std::vector<at::Tensor> halves = out.chunk(2, 1);
    at::silu_backward_out(halves[0], given * inputs[1], inputs[0]);
    at::mul_out(halves[1], given, at::silu(inputs[0]));
  }
  return out;
}

Operand Swiglu(const at::Tensor& gate_up) {
  const at::Tensor kept = Detached(gate_up);
  const auto recompute = [kept] { return SwigluValue(kept); };
  const auto pullback = [kept](const at::Tensor& gradient) {
    return std::vector{SwigluGradient(kept, gradient)};
  };
  return {WithPullback(recompute(), {gate_up}, pullback), recompute};
}

at::Tensor Rotation::Apply(const at::Tensor& x) const {
  return WithPullback(ApplyRope(Detached(x), *this, 1), {x},
                      [*this](const at::Tensor& gradient) { return std::vector{Undo(gradient)}; });
}

at::Tensor Rotation::Undo(const at::Tensor& gradient) const {
  return ApplyRope(WithDenseRows(gradient), *this, -1);
}

}  // namespace rankherd
