#include "worker/ops/pointwise.h"

#include "common/math.h"
#include "worker/ops/gpu/launch.h"
#include "worker/ops/pullback.h"
#include "worker/ops/rows.h"

namespace rankherd {
namespace {

at::Tensor Activated(const at::Tensor& gate, bool is_gelu) {
  return is_gelu ? at::gelu(gate, "tanh") : at::silu(gate);
}

at::Tensor GluValue(const at::Tensor& gate_up, bool is_gelu) {
  const int64_t width = gate_up.size(1) / 2;
  at::Tensor out = at::empty({gate_up.size(0), width}, gate_up.options());
  if (SuitsGpuKernels(gate_up)) {
    gpu::Launch(gpu::GluForward{gpu::Input(gate_up), gpu::Output(out), is_gelu}, out.size(0),
                DivideUp(width, gpu::kPack));
  } else if (const CpuKernels* kernels = CpuKernelsFor(gate_up)) {
    const TensorRows from(gate_up);
    const TensorRows to(out);
    const auto kernel = is_gelu ? kernels->geglu : kernels->swiglu;
    ForEachRow(from, [&](int64_t row) { kernel(from[row], width, to[row]); });
  } else {
    at::mul_out(out, Activated(gate_up.slice(1, 0, width), is_gelu), gate_up.slice(1, width));
  }
  return out;
}

at::Tensor ApplyRope(const at::Tensor& x, const Rotation& rotation, float direction) {
  const CpuKernels* kernels = CpuKernelsFor(x);
  const int64_t rotated = rotation.cos.size(2);
  const bool is_partial = rotated < x.size(2);
  if (kernels == nullptr) {
    const at::Tensor part = x.slice(2, 0, rotated);
    const at::Tensor turned =
        at::addcmul(part * rotation.cos, part.roll(rotated / 2, 2), rotation.sin, direction);
    return is_partial ? at::cat({turned, x.slice(2, rotated)}, 2) : turned;
  }
  at::Tensor out = is_partial ? EmptyAs(x).copy_(x) : EmptyAs(x);
  const int64_t heads = x.size(1);
  const TensorRows from(x);
  const TensorRows to(out);
  const TensorRows cos(rotation.cos);
  const TensorRows sin(rotation.sin);
  ForEachRow(from, [&](int64_t row) {
    kernels->rotate(from[row], cos[row / heads], sin[row / heads], direction, rotated, to[row]);
  });
  return out;
}

Operand Glu(const at::Tensor& gate_up, bool is_gelu) {
  const at::Tensor kept = Detached(gate_up);
  const auto recompute = [kept, is_gelu] { return GluValue(kept, is_gelu); };
  const auto pullback = [kept, is_gelu](const at::Tensor& gradient) {
    return std::vector{GluGradient(kept, gradient, is_gelu)};
  };
  return {WithPullback(recompute(), {gate_up}, pullback), recompute};
}

}  // namespace

at::Tensor GluGradient(const at::Tensor& gate_up, const at::Tensor& gradient, bool is_gelu) {
  const at::Tensor given = WithDenseRows(gradient);
  at::Tensor out = EmptyAs(gate_up);
  if (SuitsGpuKernels(gate_up)) {
    gpu::Launch(gpu::GluBackward{gpu::Input(gate_up), gpu::Input(given), gpu::Output(out), is_gelu},
                out.size(0), DivideUp(given.size(1), gpu::kPack));
  } else if (const CpuKernels* kernels = CpuKernelsFor(gate_up)) {
    const TensorRows inputs(gate_up);
    const TensorRows from(given);
    const TensorRows to(out);
    const auto kernel = is_gelu ? kernels->geglu_backward : kernels->swiglu_backward;
    ForEachRow(to, [&](int64_t row) { kernel(inputs[row], from[row], from.width(), to[row]); });
  } else {
    const std::vector<at::Tensor> inputs = gate_up.chunk(2, 1);
    std::vector<at::Tensor> halves = out.chunk(2, 1);
    if (is_gelu) {
      halves[0].copy_(at::gelu_backward(given * inputs[1], inputs[0], "tanh"));
    } else {
      at::silu_backward_out(halves[0], given * inputs[1], inputs[0]);
    }
    at::mul_out(halves[1], given, Activated(inputs[0], is_gelu));
  }
  return out;
}

Operand Swiglu(const at::Tensor& gate_up) { return Glu(gate_up, /*is_gelu=*/false); }
Operand Geglu(const at::Tensor& gate_up) { return Glu(gate_up, /*is_gelu=*/true); }

at::Tensor Rotation::Apply(const at::Tensor& x) const {
  return WithPullback(ApplyRope(Detached(x), *this, 1), {x},
                      [*this](const at::Tensor& gradient) { return std::vector{Undo(gradient)}; });
}

at::Tensor Rotation::Undo(const at::Tensor& gradient) const {
  return ApplyRope(WithDenseRows(gradient), *this, -1);
}

}  // namespace rankherd
