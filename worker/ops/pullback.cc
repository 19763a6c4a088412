#include "worker/ops/pullback.h"

#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>
#include <utility>

namespace rankherd {
namespace {

struct OutsideStep : torch::CustomClassHolder {
  std::vector<at::Tensor> values;
  JointPullback pullback;
};

struct OutsideFunction : torch::autograd::Function<OutsideFunction> {
  // NOLINTBEGIN(readability-identifier-naming): LibTorch looks for these names.
  static std::vector<at::Tensor> forward(torch::autograd::AutogradContext* context,
                                         at::TensorList /*inputs*/,
                                         const c10::intrusive_ptr<OutsideStep>& step) {
    context->saved_data["step"] = c10::IValue::make_capsule(step);
    for (at::Tensor& value : step->values) value = value.detach();
    return std::exchange(step->values, {});
  }

  static std::vector<at::Tensor> backward(torch::autograd::AutogradContext* context,
                                          const std::vector<at::Tensor>& gradients) {
    // The step is taken out of the context, so that its tensors are freed as backward proceeds.
    const auto step = std::exchange(context->saved_data["step"], {}).toCapsule();
    std::vector<at::Tensor> found = static_cast<OutsideStep&>(*step).pullback(gradients);
    found.emplace_back();  // The `step` argument has no gradient.
    return found;
  }
  // NOLINTEND(readability-identifier-naming)
};

bool NeedsGradient(at::TensorList inputs) {
  return std::ranges::any_of(inputs, [](const at::Tensor& input) { return input.requires_grad(); });
}

}  // namespace

at::Tensor WithPullback(const at::Tensor& value, at::TensorList inputs, Pullback pullback) {
  if (!NeedsGradient(inputs)) return value;
  const auto of_one = [pullback = std::move(pullback)](const std::vector<at::Tensor>& gradients) {
    return pullback(gradients.front());
  };
  return WithJointPullback({value}, inputs, of_one).front();
}

std::vector<at::Tensor> WithJointPullback(std::vector<at::Tensor> values, at::TensorList inputs,
                                          JointPullback pullback) {
  if (!NeedsGradient(inputs)) return values;
  const auto step = c10::make_intrusive<OutsideStep>();
  step->values = std::move(values);
  step->pullback = std::move(pullback);
  return OutsideFunction::apply(inputs, step);
}

}  // namespace rankherd
