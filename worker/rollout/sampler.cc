#include "worker/rollout/sampler.h"

#include "plan/slice.h"

namespace rankherd {
namespace {

// The probability of each row's least likely token that survives top-k and top-p: [rows, 1].
at::Tensor LeastKept(const at::Tensor& probs, int64_t top_k, double top_p) {
  const at::Tensor descending = std::get<0>(probs.topk(top_k, 1));
  if (top_p >= 1) return descending.narrow(1, top_k - 1, 1);
  const at::Tensor mass = descending.cumsum(1, at::kDouble);
  const at::Tensor last = at::searchsorted(mass, top_p * mass.narrow(1, top_k - 1, 1));
  return descending.gather(1, last.clamp_max(top_k - 1));
}

}  // namespace

at::Tensor SampleTokens(const at::Tensor& logprobs, const at::Tensor& uniforms,
                        const wire::Sampling& sampling) {
  const int64_t vocab = logprobs.size(1);
  const int64_t top_k = sampling.top_k() > 0 ? std::min<int64_t>(sampling.top_k(), vocab) : vocab;
  at::Tensor probs = logprobs.exp();
  if (top_k < vocab || sampling.top_p() < 1) {
    probs.masked_fill_(probs < LeastKept(probs, top_k, sampling.top_p()), 0);
  }
  const at::Tensor cumulative = probs.cumsum(1, at::kDouble);
  const at::Tensor points = uniforms.unsqueeze(1) * cumulative.narrow(1, vocab - 1, 1);
  // Only NaNs can lead past the end, and the caller sees those in the token's log-prob.
  return at::searchsorted(cumulative, points, /*out_int32=*/false, /*right=*/true)
      .clamp_max(vocab - 1);
}

at::Tensor SampleTogether(const Group& ranks, const at::Tensor& logits, int64_t vocab_size,
                          const at::Tensor& uniforms, const wire::Sampling& sampling) {
  const int64_t rows = logits.size(0);
  const int64_t share = DivideUp(rows, ranks.size());
  const int64_t missing = share * ranks.size() - rows;
  const std::vector<int64_t> counts(ranks.size(), share * logits.size(1));
  const at::Tensor padded = missing == 0 ? logits : at::constant_pad_nd(logits, {0, 0, 0, missing});
  const at::Tensor distribution = ranks.Exchange(padded, counts, counts, "logits")
                                      .view({ranks.size(), share, -1})
                                      .transpose(0, 1)
                                      .flatten(1)
                                      .narrow(1, 0, vocab_size)
                                      .log_softmax(1);
  const at::Tensor drawn = SampleTokens(
      distribution,
      at::constant_pad_nd(uniforms, {0, missing}).narrow(0, ranks.rank() * share, share), sampling);
  const at::Tensor found =
      at::cat({drawn.to(at::kDouble), distribution.gather(1, drawn).to(at::kDouble)}, 1);
  return ranks.Gather(found, "tokens").narrow(0, 0, rows);
}

}  // namespace rankherd
