#include "worker/ops/norm.h"

#include "common/math.h"
#include "worker/ops/gpu/launch.h"
#include "worker/ops/pullback.h"
#include "worker/ops/rows.h"

namespace rankherd {
namespace {

// The GPU kernels of the norm take matrices. Heads are normalized in ops/heads.h instead.
bool SuitsGpuNorm(const at::Tensor& x) { return x.dim() == 2 && SuitsGpuKernels(x); }

at::Tensor NormOfSum(const at::Tensor& x, const at::Tensor& weight, NormForm form) {
  const CpuKernels* kernels = CpuKernelsFor(x);
  if (kernels == nullptr && form.offset == 0)
    return at::rms_norm(x, {x.size(-1)}, weight, form.eps);
  if (kernels == nullptr) {
    return at::rms_norm(x.to(at::kFloat), {x.size(-1)}, weight.to(at::kFloat) + form.offset,
                        form.eps)
        .to(x.scalar_type());
  }
  at::Tensor out = EmptyAs(x);
  const TensorRows from(x);
  const TensorRows to(out);
  const void* weights = weight.const_data_ptr();
  ForEachRow(from, [&](int64_t row) {
    kernels->norm(from[row], weights, static_cast<float>(form.eps), form.offset, from.width(),
                  to[row]);
  });
  return out;
}

// Returns the sum and its norm.
std::vector<at::Tensor> NormValues(const Residual& x, const at::Tensor& weight, NormForm form) {
  if (!SuitsGpuNorm(x.base)) {
    const at::Tensor sum = x.Sum();
    return {sum, NormOfSum(sum, weight, form)};
  }
  const at::Tensor sum = x.delta.defined() ? EmptyAs(x.base) : at::Tensor();
  const at::Tensor out = EmptyAs(x.base);
  gpu::Launch(
      gpu::AddAndNorm{gpu::Input(x.base), gpu::Input(x.delta), gpu::Input(weight), gpu::Output(sum),
                      gpu::Output(out), static_cast<float>(form.eps), form.offset},
      out.size(0), DivideUp(out.size(1), gpu::kPack));
  return {sum.defined() ? sum : x.base, out};
}

// A NormTerms has the gradient of a norm's input, and rows whose sum is that of its weight.
struct NormTerms {
  at::Tensor of_input;
  at::Tensor of_weight;
};

NormTerms NormTermsOnCpu(const CpuKernels& kernels, const at::Tensor& x, const at::Tensor& weight,
                         NormForm form, const at::Tensor& gradient) {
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
                            static_cast<float>(form.eps), form.offset, to.width(), to[row],
                            static_cast<float*>(bands[row / kBand]));
    }
  });
  return {x_gradient, by_band};
}

NormTerms NormTermsByAten(const at::Tensor& x, const at::Tensor& weight, NormForm form,
                          const at::Tensor& gradient) {
  const at::Tensor wide = x.to(at::kFloat);
  const at::Tensor scale = (wide.square().mean(-1, /*keepdim=*/true) + form.eps).rsqrt_();
  const at::Tensor unit = wide * scale;
  const at::Tensor weighted = gradient.to(at::kFloat) * (weight.to(at::kFloat) + form.offset);
  const at::Tensor along = (weighted * unit).mean(-1, /*keepdim=*/true);
  return {weighted.addcmul_(unit, along, -1).mul_(scale).to(x.scalar_type()),
          unit.mul_(gradient).flatten(0, -2)};
}

std::function<at::Tensor()> NormAgain(const at::Tensor& sum, const at::Tensor& weight,
                                      NormForm form) {
  return [sum, weight = Detached(weight), form] { return NormValues({sum}, weight, form).back(); };
}

}  // namespace

at::Tensor NormGradient(const at::Tensor& x, const at::Tensor& weight, NormForm form,
                        const at::Tensor& gradient, const at::Tensor& weight_gradient,
                        const at::Tensor& residual) {
  const at::Tensor given = WithDenseRows(gradient);
  NormTerms terms;
  if (SuitsGpuNorm(x)) {
    const int64_t bands = DivideUp(x.size(0), gpu::NormBackward::kBand);
    const at::Tensor added = residual.defined() ? WithDenseRows(residual) : residual;
    terms.of_input = EmptyAs(x);
    if (weight_gradient.defined()) terms.of_weight = weight_gradient.new_empty({bands, x.size(1)});
    gpu::Launch(
        gpu::NormBackward{gpu::Input(x), gpu::Input(weight), gpu::Input(given), gpu::Input(added),
                          gpu::Output(terms.of_input), gpu::Output(terms.of_weight),
                          static_cast<float>(form.eps), form.offset},
        bands, DivideUp(x.size(1), gpu::kPack));
  } else {
    const CpuKernels* kernels = CpuKernelsFor(x);
    terms = kernels != nullptr ? NormTermsOnCpu(*kernels, x, weight, form, given)
                               : NormTermsByAten(x, weight, form, given);
    if (residual.defined()) terms.of_input.add_(residual);
  }
  if (weight_gradient.defined()) AddColumnSums(weight_gradient, terms.of_weight);
  return terms.of_input;
}

Operand RmsNorm(const at::Tensor& x, const at::Tensor& weight, NormForm form) {
  const auto recompute = NormAgain(Detached(x), weight, form);
  const auto pullback = [x = Detached(x), weight, form](const at::Tensor& gradient) {
    return std::vector{NormGradient(x, Detached(weight), form, gradient, GradientOf(weight)),
                       at::Tensor()};
  };
  return {WithPullback(recompute(), {x, weight}, pullback), recompute};
}

SumAndNorm AddAndNorm(const Residual& x, const at::Tensor& weight, NormForm form) {
  const bool has_delta = x.delta.defined();
  std::vector<at::Tensor> values = NormValues(
      {Detached(x.base), has_delta ? Detached(x.delta) : x.delta}, Detached(weight), form);
  const at::Tensor sum = values.front();
  const auto pullback = [sum, weight, form, has_delta](const std::vector<at::Tensor>& gradients) {
    const at::Tensor of_sum =
        NormGradient(sum, Detached(weight), form, gradients[1], GradientOf(weight), gradients[0]);
    std::vector found = {at::Tensor(), of_sum};
    if (has_delta) found.push_back(of_sum);
    return found;
  };
  std::vector inputs = {weight, x.base};
  if (has_delta) inputs.push_back(x.delta);
  values = WithJointPullback(std::move(values), inputs, pullback);
  return {values[0], {values[1], NormAgain(sum, weight, form)}};
}

}  // namespace rankherd
