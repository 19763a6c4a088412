// The log-probs of a micro-batch's targets, without ever holding targets x vocabulary whole.
#pragma once

#include <cstdint>
#include <vector>

#include "batch/work_sizes.h"
#include "worker/layers/decoder.h"
#include "worker/ops/softmax.h"

namespace rankherd {

// Each tensor-parallel rank takes the softmax of its part of the vocabulary, a chunk of targets at
// a time, and the ranks then exchange three numbers for each target. It differentiates by hand, so
// that a chunk's logits can be dropped and computed again.
class TargetLogProbs {
 public:
  struct Settings {
    double temperature = 1;
    bool with_entropy = false;
    int64_t chunk_elements = kLogitChunkElements;
  };

  // normed: [targets, hidden]; unembedding: [this rank's vocabulary, hidden]; tokens: [targets]
  TargetLogProbs(const Decoder& decoder, const at::Tensor& normed, at::Tensor unembedding,
                 const at::Tensor& tokens, Settings settings);

  // [targets], fp32, the same on every rank. The entropy is that of the whole vocabulary.
  const at::Tensor& logprobs() const { return logprobs_; }
  const at::Tensor& entropy() const { return entropy_; }

  // Adds to `unembedding_gradient`, which is fp32, and returns this rank's term of the gradient of
  // `normed`. Call once. `entropy_gradient` is undefined where the loss does not depend on it.
  at::Tensor Backward(const at::Tensor& logprob_gradient, const at::Tensor& unembedding_gradient,
                      const at::Tensor& entropy_gradient = {});

 private:
  // [3, rows], over this rank's part alone: the log of its sum, the target's log-prob, the entropy.
  at::Tensor ScoreChunk(size_t chunk);

  const Decoder& decoder_;
  const at::Tensor unembedding_;
  const Settings settings_;
  // The last is a full one, since it is not computed again.
  const std::vector<int64_t> chunk_rows_;
  const Decoder::TokenRows targets_;
  const std::vector<at::Tensor> normed_;
  const std::vector<at::Tensor> rows_;
  at::Tensor logprobs_;
  at::Tensor entropy_;
  // The log-prob of this rank's part of the vocabulary: [targets, 1].
  at::Tensor own_log_mass_;
  // By chunk, over this rank's part alone.
  std::vector<Softmax> softmaxes_;
  // The last chunk's, with which backward starts.
  at::Tensor last_logits_;
};

}  // namespace rankherd
