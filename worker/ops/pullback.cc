#include "worker/ops/pullback.h"

#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>
#include <utility>

namespace rankherd {
namespace {

struct OutsideStep : torch::CustomClassHolder {
  at::Tensor value;
  Pullback pullback;
};

struct OutsideFunction : torch::autograd::Function<OutsideFunction> {
  // NOLINTBEGIN(readability-identifier-naming): LibTorch looks for these names.
  static at::Tensor forward(torch::autograd::AutogradContext* context, at::TensorList /*inputs*/,
                            const c10::intrusive_ptr<OutsideStep>& step) {
    context->saved_data["step"] = c10::IValue::make_capsule(step);
    return std::exchange(step->value, {}).detach();
  }

  static std::vector<at::Tensor> backward(torch::autograd::AutogradContext* context,
                                          const std::vector<at::Tensor>& gradients) {
    // The step is taken out of the context, so that its tensors are freed as backward proceeds.
    const auto step = std::exchange(context->saved_data["step"], {}).toCapsule();
    std::vector<at::Tensor> found = static_cast<OutsideStep&>(*step).pullback(gradients.front());
    found.emplace_back();  // The `step` argument has no gradient.
    return found;
  }
  // NOLINTEND(readability-identifier-naming)
};

}  // namespace

at::Tensor WithPullback(const at::Tensor& value, at::TensorList inputs, Pullback pullback) {
  if (std::ranges::none_of(inputs, [](const at::Tensor& input) { return input.requires_grad(); }))
    return value;
  const auto step = c10::make_intrusive<OutsideStep>();
  step->value = value;
  step->pullback = std::move(pullback);
  return OutsideFunction::apply(inputs, step);
}

}  // namespace rankherd
