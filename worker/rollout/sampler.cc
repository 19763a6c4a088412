#include "worker/rollout/sampler.h"

#include "common/math.h"

namespace rankherd {

at::Tensor SampleVocabParallel(const ProcessGroup& ranks, const at::Tensor& logits,
                               int64_t vocab_size, const at::Tensor& settings) {
  const int64_t rows = logits.size(0);
  const int64_t share = DivideUp(rows, ranks.size());
  const int64_t missing = share * ranks.size() - rows;
  const auto padded = [&](const at::Tensor& x) {
    return missing == 0 ? x : at::cat({x, x.narrow(0, 0, 1).expand({missing, -1})});
  };
  const std::vector<int64_t> counts(ranks.size(), share * logits.size(1));
  const at::Tensor whole = ranks.AllToAll(padded(logits), counts, counts, "logits")
                               .view({ranks.size(), share, -1})
                               .transpose(0, 1)
                               .flatten(1)
                               .narrow(1, 0, vocab_size);
  const at::Tensor found =
      SampleTokens(whole, padded(settings).narrow(0, ranks.rank() * share, share));
  return ranks.AllGather(found, "tokens").narrow(0, 0, rows);
}

at::Tensor ProbeVocabParallel(const ProcessGroup& ranks, const at::Tensor& logits,
                              int64_t vocab_size, const at::Tensor& tokens, int64_t top) {
  const at::Tensor logprobs = ranks.AllGather(logits, "probed_logits")
                                  .view({ranks.size(), logits.size(0), -1})
                                  .transpose(0, 1)
                                  .flatten(1)
                                  .narrow(1, 0, vocab_size)
                                  .log_softmax(1);
  const auto [best, likeliest] = logprobs.topk(top, 1);
  return at::cat({logprobs.gather(1, tokens.unsqueeze(1)).to(at::kDouble),
                  likeliest.to(at::kDouble), best.to(at::kDouble)},
                 1);
}

}  // namespace rankherd
