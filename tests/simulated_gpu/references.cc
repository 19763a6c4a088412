#include "tests/simulated_gpu/references.h"

#include <limits>
#include <map>

namespace rankherd::simulated_gpu {
namespace {

using torch::jit::Stack;

at::Tensor Widened(const at::Tensor& x) {
  return x.defined() && at::isReducedFloatingType(x.scalar_type()) ? x.to(at::kFloat) : x;
}

Stack ByCpuKernel(const HostCall& call) {
  Stack stack = call.arguments;
  call.op.callBoxed(stack);
  return stack;
}

Stack ByCpuKernelInFp32(const HostCall& call) {
  HostCall wide = call;
  for (c10::IValue& argument : wide.arguments) {
    if (argument.isTensor()) argument = Widened(argument.toTensor());
  }
  return ByCpuKernel(wide);
}

// cuBLAS sums in fp32 and rounds once, if its output has fewer bits.
Stack Product(const HostCall& call) { return {call.Wide("self").matmul(call.Wide("mat2"))}; }

Stack AddedProduct(const HostCall& call) {
  return {at::addmm(call.Wide("self"), call.Wide("mat1"), call.Wide("mat2"),
                    call["beta"].toScalar(), call["alpha"].toScalar())};
}

// The grouped kernel does not write the rows after the last group. On some GPUs, it does not write
// the matrix of an empty group either.
Stack GroupedProduct(const HostCall& call) {
  at::Tensor product = ByCpuKernelInFp32(call).front().toTensor();
  const at::Tensor ends = call["offs"].toTensor();
  if (product.dim() == 2) {
    product.slice(0, ends[-1].item<int64_t>()).fill_(NAN);
  } else {
    product.index_put_({ends.diff(1, 0, ends.new_zeros({1})) == 0}, NAN);
  }
  return {product};
}

// CUDA sums a row as a tree, and so does the CPU's sum(). The CPU's softmax keeps running sums,
// which lose digits over a large vocabulary.
at::Tensor LessItsPeak(const HostCall& call) {
  const at::Tensor x = call.Wide("self");
  return x - x.amax(call["dim"].toInt(), /*keepdim=*/true);
}

Stack Softmax(const HostCall& call) {
  const at::Tensor weights = LessItsPeak(call).exp_();
  return {weights.div_(weights.sum(call["dim"].toInt(), /*keepdim=*/true))};
}

Stack LogSoftmax(const HostCall& call) {
  const at::Tensor x = LessItsPeak(call);
  return {x.sub_(x.exp().sum(call["dim"].toInt(), /*keepdim=*/true).log_())};
}

// [rows, normalized elements]
at::Tensor NormRows(const HostCall& call, const std::string& name) {
  return call.Wide(name).reshape(
      {-1, c10::multiply_integers(call["normalized_shape"].toIntVector())});
}

at::Tensor NormWeight(const HostCall& call) {
  return call.Wide("weight").defined() ? NormRows(call, "weight") : at::ones({});
}

Stack RmsNormForward(const HostCall& call) {
  const at::Tensor x = NormRows(call, "input");
  const double eps =
      call["eps"].toOptional<double>().value_or(std::numeric_limits<float>::epsilon());
  const at::Tensor scale = (x.square().mean(1, /*keepdim=*/true) + eps).rsqrt();
  return {x * scale * NormWeight(call), scale};
}

Stack RmsNormBackward(const HostCall& call) {
  const at::Tensor scale = call.Wide("rstd").reshape({-1, 1});
  const at::Tensor normed = NormRows(call, "input") * scale;
  const at::Tensor gradient = NormRows(call, "grad_out");
  const at::Tensor weighted = gradient * NormWeight(call);
  return {scale * (weighted - normed * (weighted * normed).mean(1, /*keepdim=*/true)),
          (gradient * normed).sum(0)};
}

}  // namespace

c10::IValue HostCall::operator[](const std::string& name) const {
  const std::optional<int> index = op.schema().argumentIndexWithName(name);
  return index ? arguments[*index] : c10::IValue();
}

at::Tensor HostCall::Wide(const std::string& name) const {
  return Widened((*this)[name].toOptional<at::Tensor>().value_or(at::Tensor()));
}

Stack ComputeOnHost(const HostCall& call) {
  // A name stands for all of its overloads.
  static const auto& references = *new std::map<std::string, Stack (*)(const HostCall&)>{
      {"aten::mm", &Product},
      {"aten::bmm", &Product},
      {"aten::addmm", &AddedProduct},
      {"aten::addmm_", &AddedProduct},
      {"aten::_softmax", &Softmax},
      {"aten::_log_softmax", &LogSoftmax},
      {"aten::_grouped_mm", &GroupedProduct},
      {"aten::native_layer_norm", &ByCpuKernelInFp32},
      {"aten::native_layer_norm_backward", &ByCpuKernelInFp32},
      {"aten::_fused_rms_norm", &RmsNormForward},
      {"aten::_fused_rms_norm_backward", &RmsNormBackward},
      {"aten::_flash_attention_forward", &FlashForward},
      {"aten::_flash_attention_backward", &FlashBackward},
      {"aten::_efficient_attention_forward", &EfficientForward},
      {"aten::_efficient_attention_backward", &EfficientBackward},
  };
  const auto found = references.find(call.op.schema().name());
  return found == references.end() ? ByCpuKernel(call) : found->second(call);
}

}  // namespace rankherd::simulated_gpu
