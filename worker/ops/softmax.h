// This file computes the softmax over a vocabulary in as few passes over the logits as possible.
// Logits are [rows, vocab] in fp32, and nothing here is differentiable.
#pragma once

#include "collectives/torch.h"

namespace rankherd {

// Softmax holds the statistics of each row, as [rows, 1] tensors. `peak` is the largest logit, and
// log p = logit - peak - lse.
struct Softmax {
  // Computes the statistics of `logits`. Unless `with_entropy` is set, `entropy` may be undefined.
  static Softmax Of(const at::Tensor& logits, bool with_entropy);

  // Overwrites the logits with p * (constant + slope * log p), and returns them. The gradients of
  // log-probs and of the entropy have this form. `constant` and `slope` are [rows, 1], and an
  // undefined `slope` counts as 0.
  at::Tensor Weigh(const at::Tensor& logits, const at::Tensor& constant,
                   const at::Tensor& slope) const;

  at::Tensor peak;
  at::Tensor lse;
  at::Tensor entropy;
};

// Returns the softmax of each row, and may overwrite `logits`.
at::Tensor ToProbabilities(const at::Tensor& logits);

// Returns each row's top-p (nucleus) threshold as [rows, 1], without sorting the row. That is the
// probability of the least likely token in the smallest set whose probabilities sum to `mass`. It
// is 0 if the whole row sums to less.
at::Tensor TopPThreshold(const at::Tensor& probs, double mass);

}  // namespace rankherd
