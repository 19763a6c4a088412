#include "worker/ops/softmax.h"

#include "worker/ops/dispatch.h"

namespace rankherd {

Softmax Softmax::Of(const at::Tensor& logits, bool with_entropy) {
  if (const CpuKernels* kernels = CpuKernelsFor(logits)) {
    const at::Tensor found = at::empty({logits.size(0), 3}, logits.options());
    auto* summaries = static_cast<SoftmaxSummary*>(found.data_ptr());
    const TensorRows rows(logits);
    ForEachRow(rows, [&](int64_t row) {
      summaries[row] = kernels->summarize(static_cast<float*>(rows[row]), rows.width());
    });
    return {found.narrow(1, 0, 1), found.narrow(1, 1, 1), found.narrow(1, 2, 1)};
  }
  const at::Tensor logprobs = logits.log_softmax(1);
  return {logits.amax(1, /*keepdim=*/true), -logprobs.amax(1, /*keepdim=*/true),
          with_entropy ? -logprobs.exp().mul_(logprobs).sum(1, /*keepdim=*/true) : at::Tensor()};
}

at::Tensor Softmax::Weigh(const at::Tensor& logits, const at::Tensor& constant,
                          const at::Tensor& slope) const {
  if (const CpuKernels* kernels = CpuKernelsFor(logits)) {
    const at::Tensor columns =
        at::cat({peak, log_sum, constant, slope.defined() ? slope : at::zeros_like(constant)}, 1);
    const auto given = columns.accessor<float, 2>();
    const TensorRows rows(logits);
    ForEachRow(rows, [&](int64_t row) {
      kernels->weigh(static_cast<float*>(rows[row]), {given[row][0], given[row][1], 0},
                     given[row][2], given[row][3], rows.width());
    });
    return logits;
  }
  const at::Tensor logprobs = logits.sub_(peak).sub_(log_sum);
  const at::Tensor factor = slope.defined() ? at::addcmul(constant, logprobs, slope) : constant;
  return logprobs.exp_().mul_(factor);
}

at::Tensor ToProbabilities(const at::Tensor& logits) {
  const CpuKernels* kernels = CpuKernelsFor(logits);
  if (kernels == nullptr) return logits.softmax(1);
  const TensorRows rows(logits);
  ForEachRow(rows, [&](int64_t row) {
    auto* own = static_cast<float*>(rows[row]);
    kernels->weigh(own, kernels->summarize(own, rows.width()), 1, 0, rows.width());
  });
  return logits;
}

}  // namespace rankherd
