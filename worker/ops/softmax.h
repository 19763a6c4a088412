// The softmax over a vocabulary, in as few passes over the logits as can be. They are [rows, vocab]
// in fp32, and none of this is differentiable.
#pragma once

#include "collectives/torch.h"

namespace rankherd {

// Each is [rows, 1]. log p = logit - peak - lse.
struct Softmax {
  // Without `with_entropy`, that may be left undefined.
  static Softmax Of(const at::Tensor& logits, bool with_entropy);

  // Overwrites the logits with p * (constant + slope * log p), and returns them. Both factors are
  // [rows, 1], and `slope` may be undefined.
  at::Tensor Weigh(const at::Tensor& logits, const at::Tensor& constant,
                   const at::Tensor& slope) const;

  at::Tensor peak;
  at::Tensor lse;
  at::Tensor entropy;
};

// It may overwrite the logits.
at::Tensor ToProbabilities(const at::Tensor& logits);

// For each row, the least likely of the fewest tokens that add up to `mass`, or 0 if all of them
// fall short: [rows, 1]. It sorts no row.
at::Tensor LeastWithinMass(const at::Tensor& probs, double mass);

}  // namespace rankherd
