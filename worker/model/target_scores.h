// The log-probs of a micro-batch's targets, without ever holding targets x vocabulary whole.
#pragma once

#include <cstdint>

#include "collectives/torch.h"

namespace rankherd {

// Differentiates by hand, so that a chunk's logits can be dropped and computed again.
class TargetScores {
 public:
  static constexpr int64_t kChunkElements = int64_t{1} << 26;

  // normed: [targets, hidden]; unembedding: [vocab, hidden]; tokens: [targets]
  TargetScores(const at::Tensor& normed, at::Tensor unembedding, const at::Tensor& tokens,
               double temperature, int64_t chunk_elements = kChunkElements);

  // [targets], fp32
  const at::Tensor& logprobs() const { return logprobs_; }

  // Adds to `unembedding_gradient`, which is fp32, and returns the gradient of `normed`. Call once.
  at::Tensor Backward(const at::Tensor& logprob_gradient, const at::Tensor& unembedding_gradient);

 private:
  const at::Tensor unembedding_;
  const double temperature_;
  const int64_t chunk_rows_;
  const std::vector<at::Tensor> normed_;
  const std::vector<at::Tensor> tokens_;
  at::Tensor logprobs_;
  // The last chunk's whole distribution, with which backward starts.
  at::Tensor last_distribution_;
};

}  // namespace rankherd
