// This file computes the log-probs of a micro-batch's target tokens, without ever materializing the
// whole [targets, vocabulary] logits.
#pragma once

#include <cstdint>
#include <vector>

#include "worker/layers/decoder.h"
#include "worker/ops/softmax.h"

namespace rankherd {

// TargetLogProbs is a chunked, vocabulary-parallel cross-entropy. Each tensor-parallel rank takes
// the softmax over its shard of the vocabulary, one chunk of targets at a time, and the ranks then
// exchange three numbers per target. Backward is written by hand, so that a chunk's logits can be
// freed and recomputed.
class TargetLogProbs {
 public:
  struct Settings {
    double temperature = 1;
    bool with_entropy = false;
    // The maximum number of logits in a chunk.
    int64_t chunk_elements;
  };

  // normed: [targets, hidden]; unembedding: [this rank's vocabulary, hidden]; tokens: [targets]
  TargetLogProbs(const Decoder& decoder, const at::Tensor& normed, at::Tensor unembedding,
                 const at::Tensor& tokens, Settings settings);

  // Both are [targets] in fp32, and are the same on every rank. The entropy is over the whole
  // vocabulary, and is defined only if `with_entropy` is set.
  const at::Tensor& logprobs() const { return logprobs_; }
  const at::Tensor& entropy() const { return entropy_; }

  // Adds to `unembedding_gradient`, which is fp32, or undefined for a frozen LM head. Returns this
  // rank's contribution to the gradient of `normed`. Call it only once. Leave `entropy_gradient`
  // undefined if the loss does not depend on the entropy.
  at::Tensor Backward(const at::Tensor& logprob_gradient, const at::Tensor& unembedding_gradient,
                      const at::Tensor& entropy_gradient = {});

 private:
  const Decoder& decoder_;
  const at::Tensor unembedding_;
  const Settings settings_;
  // The number of targets in each chunk. Any short chunk comes first, because the last chunk is the
  // one that backward does not have to recompute.
  const std::vector<int64_t> chunk_rows_;
  const Decoder::TokenRows targets_;
  const std::vector<at::Tensor> normed_;
  const std::vector<at::Tensor> rows_;
  at::Tensor logprobs_;
  at::Tensor entropy_;
  // The log of the total probability of this rank's shard of the vocabulary: [targets, 1].
  at::Tensor own_log_mass_;
  // The softmax summary of each chunk, over this rank's shard of the vocabulary alone.
  std::vector<at::Tensor> summaries_;
  // The logits of the last chunk, which are kept because backward starts with that chunk.
  at::Tensor last_logits_;
};

}  // namespace rankherd
