#include "worker/ops/softmax.h"

#include <algorithm>
#include <array>

#include "common/math.h"
#include "worker/ops/gpu/launch.h"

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

at::Tensor SummarizeSoftmax(const at::Tensor& logits, const at::Tensor& targets,
                            bool with_entropy) {
  at::Tensor summary = logits.new_empty({logits.size(0), kSummaryColumns});
  if (SuitsGpuKernels(logits)) {
    gpu::Launch(gpu::SoftmaxForward{gpu::Input(logits), gpu::ListOf<int64_t>(targets),
                                    gpu::Output(summary)},
                logits.size(0), DivideUp(logits.size(1), gpu::kPack));
  } else if (const CpuKernels* kernels = CpuKernelsFor(logits)) {
    const TensorRows rows(logits);
    const TensorRows out(summary);
    ForEachRow(rows, [&, target = targets.const_data_ptr<int64_t>()](int64_t row) {
      const auto* own = static_cast<const float*>(rows[row]);
      const auto [peak, lse, entropy] = kernels->summarize(own, rows.width());
      std::ranges::copy(std::array{peak, lse, entropy, own[target[row]] - peak - lse},
                        static_cast<float*>(out[row]));
    });
  } else {
    const at::Tensor logprobs = LogSoftmaxByAten(logits);
    const at::Tensor lse = -logprobs.amax(1);
    at::stack_out(summary,
                  {logits.amax(1), lse,
                   with_entropy ? -logprobs.exp().mul_(logprobs).sum(1) : at::zeros_like(lse),
                   logprobs.gather(1, targets.unsqueeze(1)).squeeze(1)},
                  1);
  }
  return summary;
}

at::Tensor SoftmaxGradient(const at::Tensor& logits, const at::Tensor& targets,
                           const at::Tensor& summary, const at::Tensor& factors,
                           at::ScalarType type) {
  if (SuitsGpuKernels(logits)) {
    at::Tensor out = type == at::kFloat ? logits : at::empty_like(logits, type);
    gpu::Launch(gpu::SoftmaxBackward{gpu::Input(logits), gpu::ListOf<int64_t>(targets),
                                     gpu::Input(summary), gpu::Input(factors), gpu::Output(out)},
                logits.size(0), DivideUp(logits.size(1), gpu::kPack));
    return out;
  }
  if (const CpuKernels* kernels = CpuKernelsFor(logits)) {
    const auto found = summary.accessor<float, 2>();
    const auto given = factors.accessor<float, 2>();
    const TensorRows rows(logits);
    ForEachRow(rows, [&](int64_t row) {
      kernels->weigh(static_cast<float*>(rows[row]), {found[row][kPeak], found[row][kLse], 0},
                     given[row][0], given[row][1], rows.width());
    });
  } else {
    logits.sub_(summary.narrow(1, kPeak, 1)).sub_(summary.narrow(1, kLse, 1));
    const at::Tensor factor = at::addcmul(factors.narrow(1, 0, 1), logits, factors.narrow(1, 1, 1));
    logits.exp_().mul_(factor);
  }
  return logits.scatter_add_(1, targets.unsqueeze(1), factors.narrow(1, 2, 1)).to(type);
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
