#include "worker/ops/softmax.h"

#include <algorithm>

#include "worker/ops/dispatch.h"

namespace rankherd {
namespace {

// Finds each row's top-p threshold by binary search over its bits, starting with the highest.
at::Tensor BisectForMass(const at::Tensor& probs, double mass) {
  const at::Tensor bits = at::zeros({probs.size(0), 1}, probs.options().dtype(at::kInt));
  for (int bit = 1 << (kProbabilityBits - 1); bit > 0; bit /= 2) {
    const at::Tensor kept = at::where(probs >= (bits + bit).view(at::kFloat), probs, 0);
    bits.add_(kept.sum(1, /*keepdim=*/true) >= mass, bit);
  }
  return bits.view(at::kFloat);
}

// On the CPU, ATen's softmax keeps one running sum per SIMD lane, which loses precision over a
// large vocabulary. ATen's sum() does not, so the result is normalized again with sum().
at::Tensor LogSoftmaxByAten(const at::Tensor& logits) {
  at::Tensor logprobs = logits.log_softmax(1);
  return logits.is_cpu() ? logprobs.sub_(logprobs.exp().sum(1, /*keepdim=*/true).log_()) : logprobs;
}

at::Tensor SoftmaxByAten(const at::Tensor& logits) {
  at::Tensor probs = logits.softmax(1);
  return logits.is_cpu() ? probs.div_(probs.sum(1, /*keepdim=*/true)) : probs;
}

}  // namespace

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
  const at::Tensor logprobs = LogSoftmaxByAten(logits);
  return {logits.amax(1, /*keepdim=*/true), -logprobs.amax(1, /*keepdim=*/true),
          with_entropy ? -logprobs.exp().mul_(logprobs).sum(1, /*keepdim=*/true) : at::Tensor()};
}

at::Tensor Softmax::Weigh(const at::Tensor& logits, const at::Tensor& constant,
                          const at::Tensor& slope) const {
  if (const CpuKernels* kernels = CpuKernelsFor(logits)) {
    const at::Tensor columns =
        at::cat({peak, lse, constant, slope.defined() ? slope : at::zeros_like(constant)}, 1);
    const auto given = columns.accessor<float, 2>();
    const TensorRows rows(logits);
    ForEachRow(rows, [&](int64_t row) {
      kernels->weigh(static_cast<float*>(rows[row]), {given[row][0], given[row][1], 0},
                     given[row][2], given[row][3], rows.width());
    });
    return logits;
  }
  const at::Tensor logprobs = logits.sub_(peak).sub_(lse);
  const at::Tensor factor = slope.defined() ? at::addcmul(constant, logprobs, slope) : constant;
  return logprobs.exp_().mul_(factor);
}

at::Tensor ToProbabilities(const at::Tensor& logits) {
  const CpuKernels* kernels = CpuKernelsFor(logits);
  if (kernels == nullptr) return SoftmaxByAten(logits);
  const TensorRows rows(logits);
  ForEachRow(rows, [&](int64_t row) {
    auto* own = static_cast<float*>(rows[row]);
    kernels->weigh(own, kernels->summarize(own, rows.width()), 1, 0, rows.width());
  });
  return logits;
}

at::Tensor TopPThreshold(const at::Tensor& probs, double mass) {
  if (const CpuKernels* kernels = CpuKernelsFor(probs)) {
    at::Tensor least = at::empty({probs.size(0), 1}, probs.options());
    auto* found = least.data_ptr<float>();
    const TensorRows rows(probs);
    ForEachRow(rows, [&](int64_t row) {
      found[row] = kernels->threshold(static_cast<float*>(rows[row]), mass, rows.width());
    });
    return least;
  }
  // The likeliest few tokens usually cover `mass`, so only the other rows need the binary search.
  // Finding those rows makes the host wait for the device.
  const int64_t few = std::min<int64_t>(1024, probs.size(1));
  const at::Tensor descending = std::get<0>(probs.topk(few, 1));
  const at::Tensor last = (descending.cumsum(1, at::kDouble) < mass).sum(1, /*keepdim=*/true);
  at::Tensor least = descending.gather(1, last.clamp_max(few - 1));
  const at::Tensor flat = (last.squeeze(1) == few).nonzero().squeeze(1);
  if (flat.numel() > 0)
    least.index_copy_(0, flat, BisectForMass(probs.index_select(0, flat), mass));
  return least;
}

}  // namespace rankherd
