#include "worker/rollout/sampler.h"

#include <utility>

#include "common/math.h"
#include "sharding/slice.h"
#include "worker/ops/softmax.h"

namespace rankherd {
namespace {

// Returns the probability of each row's least likely token that passes top-k and top-p: [rows, 1].
at::Tensor TopKThreshold(const at::Tensor& probs, int64_t top_k, double top_p) {
  const at::Tensor descending = std::get<0>(probs.topk(top_k, 1));
  if (top_p >= 1) return descending.narrow(1, top_k - 1, 1);
  const at::Tensor mass = descending.cumsum(1, at::kDouble);
  const at::Tensor last = at::searchsorted(mass, top_p * mass.narrow(1, top_k - 1, 1));
  return descending.gather(1, last.clamp_max(top_k - 1));
}

struct Inverted {
  at::Tensor index;
  // How far into the chosen item's weight the sampled point lies, in [0, 1). It can serve as the
  // uniform number for sampling within that item.
  at::Tensor rest;
};

// Picks one item per row, in proportion to its weight, by inverting the CDF at `uniforms`.
// `weights` is [rows, items], and `uniforms` and the results are [rows, 1].
Inverted Invert(const at::Tensor& weights, const at::Tensor& uniforms) {
  const int64_t items = weights.size(1);
  const at::Tensor ends = weights.cumsum(1, at::kDouble);
  const at::Tensor points = uniforms * ends.narrow(1, items - 1, 1);
  // Only NaNs can put the index past the end, and the caller detects those in the token's log-prob.
  const at::Tensor index =
      at::searchsorted(ends, points, /*out_int32=*/false, /*right=*/true).clamp_max(items - 1);
  const at::Tensor rest = 1 - (ends.gather(1, index) - points) / weights.gather(1, index);
  return {index, rest.clamp(0, 1 - 1e-12)};
}

}  // namespace

at::Tensor SampleTokens(const at::Tensor& probs, const at::Tensor& uniforms,
                        const wire::Sampling& sampling) {
  const int64_t vocab = probs.size(1);
  if (sampling.top_k() > 0 && sampling.top_k() < vocab) {
    probs.masked_fill_(probs < TopKThreshold(probs, sampling.top_k(), sampling.top_p()), 0);
  } else if (sampling.top_p() < 1) {
    probs.masked_fill_(probs < TopPThreshold(probs, sampling.top_p()), 0);
  }
  if (sampling.min_p() > 0)
    probs.masked_fill_(probs < probs.amax(1, /*keepdim=*/true) * sampling.min_p(), 0);
  // Sampling picks a chunk of the vocabulary first, and then a token in that chunk. This avoids a
  // cumulative sum over the whole vocabulary.
  constexpr int64_t kChunk = 128;
  const int64_t missing = RoundUp(vocab, kChunk) - vocab;
  const at::Tensor chunks =
      (missing == 0 ? probs : at::constant_pad_nd(probs, {0, missing})).unflatten(1, {-1, kChunk});
  const auto [chunk, rest] = Invert(chunks.sum(2), uniforms.unsqueeze(1));
  const at::Tensor within = chunks.gather(1, chunk.unsqueeze(2).expand({-1, 1, kChunk}));
  return (chunk * kChunk + Invert(within.squeeze(1), rest).index).clamp_max(vocab - 1);
}

at::Tensor SampleVocabParallel(const ProcessGroup& ranks, const at::Tensor& logits,
                               int64_t vocab_size, const at::Tensor& uniforms,
                               const wire::Sampling& sampling) {
  const int64_t rows = logits.size(0);
  const int64_t share = DivideUp(rows, ranks.size());
  const int64_t missing = share * ranks.size() - rows;
  const std::vector<int64_t> counts(ranks.size(), share * logits.size(1));
  const at::Tensor padded = missing == 0 ? logits : at::constant_pad_nd(logits, {0, 0, 0, missing});
  at::Tensor whole = ranks.AllToAll(padded, counts, counts, "logits")
                         .view({ranks.size(), share, -1})
                         .transpose(0, 1)
                         .flatten(1)
                         .narrow(1, 0, vocab_size)
                         .contiguous();
  // Greedy decoding compares logits, because different logits may round to the same probability.
  at::Tensor drawn = sampling.top_k() == 1 ? whole.argmax(1, /*keepdim=*/true) : at::Tensor();
  const at::Tensor probs = ToProbabilities(std::exchange(whole, {}));
  if (!drawn.defined()) {
    drawn = SampleTokens(
        probs, at::constant_pad_nd(uniforms, {0, missing}).narrow(0, ranks.rank() * share, share),
        sampling);
  }
  const at::Tensor found =
      at::cat({drawn.to(at::kDouble), probs.gather(1, drawn).to(at::kDouble).log()}, 1);
  return ranks.AllGather(found, "tokens").narrow(0, 0, rows);
}

}  // namespace rankherd
