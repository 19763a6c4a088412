#include "worker/ops/low_rank.h"

#include "worker/ops/matmul.h"

namespace rankherd {

at::Tensor Adapter::AddTo(const at::Tensor& product, const at::Tensor& x) const {
  const at::Tensor activations = Matmul(x, Detached(a).t()).mul_(scale);
  const int64_t rank = b.size(1);
  int64_t row = 0;
  for (int64_t i = 0; i < std::ssize(outputs); ++i) {
    const auto [first, rows] = outputs[i];
    product.narrow(1, first, rows)
        .addmm_(activations.narrow(1, i * rank, rank), Detached(b).narrow(0, row, rows).t());
    row += rows;
  }
  return activations;
}

void Adapter::Backward(const at::Tensor& gradient, const at::Tensor& x,
                       const at::Tensor& activations, const at::Tensor& x_gradient) const {
  const int64_t rank = b.size(1);
  std::vector<at::Tensor> parts;
  int64_t row = 0;
  for (int64_t i = 0; i < std::ssize(outputs); ++i) {
    const auto [first, rows] = outputs[i];
    const at::Tensor own = gradient.narrow(1, first, rows);
    parts.push_back(own.mm(Detached(b).narrow(0, row, rows)));
    AddMatmul(b.grad().narrow(0, row, rows), own.t(), activations.narrow(1, i * rank, rank));
    row += rows;
  }
  const at::Tensor of_activations = at::cat(parts, 1).mul_(scale);
  AddMatmul(a.grad(), of_activations.t(), x);
  x_gradient.addmm_(of_activations, Detached(a));
}

}  // namespace rankherd
