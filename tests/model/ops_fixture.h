// The fixture for tests of one operation, as each processor runs it, against double precision.
#pragma once

#include <torch/csrc/autograd/autograd.h>

#include "tests/model/fixtures.h"

namespace rankherd {

class Ops : public OnProcessor<at::ScalarType> {
 protected:
  using Inputs = std::vector<at::Tensor>;
  using Function = std::function<at::Tensor(const Inputs&)>;

  Ops() { at::manual_seed(0); }

  static at::ScalarType type() { return std::get<0>(GetParam()); }
  static at::Tensor Random(at::IntArrayRef shape) { return at::randn(shape).to(Options(type())); }

  // Relative to the largest element: a few roundings of the type.
  static void ExpectNear(const at::Tensor& found, const at::Tensor& truth) {
    ASSERT_EQ(found.sizes(), truth.sizes());
    const double tolerance = found.scalar_type() == at::kBFloat16 ? 0x1p-6 : 0x1p-19;
    EXPECT_LE((found.to(at::kDouble) - truth).abs().max().item<double>(),
              tolerance * truth.abs().max().item<double>());
  }

  // The value, and the gradient of each input, whether autograd gets that or it is added in place.
  static void ExpectSameFunction(const Inputs& inputs, const Function& own, const Function& plain) {
    Inputs narrow;
    Inputs wide;
    for (const at::Tensor& input : inputs) {
      narrow.push_back(input.detach().requires_grad_());
      narrow.back().mutable_grad() = at::zeros_like(input, at::kFloat);
      wide.push_back(input.to(at::kDouble).requires_grad_());
    }
    const at::Tensor found = own(narrow);
    const at::Tensor truth = plain(wide);
    ExpectNear(found, truth);
    const at::Tensor seed = Random(truth.sizes());
    const Inputs gradients = torch::autograd::grad({found}, narrow, {seed}, /*retain_graph=*/false,
                                                   /*create_graph=*/false, /*allow_unused=*/true);
    const Inputs true_gradients = torch::autograd::grad({truth}, wide, {seed.to(at::kDouble)});
    for (size_t i = 0; i < inputs.size(); ++i) {
      ExpectNear(gradients[i].defined() ? gradients[i] : narrow[i].grad().to(type()),
                 true_gradients[i]);
    }
  }

  Dice dice_{0};
};

}  // namespace rankherd
