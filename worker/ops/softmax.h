// This file computes the softmax over a vocabulary in as few passes over the logits as possible.
// Logits are [rows, vocab] in fp32, and nothing here is differentiable.
#pragma once

#include "collectives/torch.h"

namespace rankherd {

// These are the columns of a summary. The peak is the largest logit, and log p = logit - peak -
// lse.
enum SummaryColumn : uint8_t { kPeak, kLse, kEntropy, kTargetLogProb, kSummaryColumns };

// Returns the summary of each row, given each row's target token. Unless `with_entropy` is set, the
// entropy may be 0.
at::Tensor SummarizeSoftmax(const at::Tensor& logits, const at::Tensor& targets, bool with_entropy);

// Returns p * (a + b * log p) + c * [token is the target] in `type`, and may overwrite `logits`.
// The gradients of a log-prob and of the entropy have this form. `factors` is [rows, 3], and has
// each row's a, b and c.
at::Tensor SoftmaxGradient(const at::Tensor& logits, const at::Tensor& targets,
                           const at::Tensor& summary, const at::Tensor& factors,
                           at::ScalarType type);

// Returns the softmax of each row, and may overwrite `logits`.
at::Tensor ToProbabilities(const at::Tensor& logits);

// Returns each row's top-p (nucleus) threshold as [rows, 1], without sorting the row. That is the
// probability of the least likely token in the smallest set whose probabilities sum to `mass`. It
// is 0 if the whole row sums to less.
at::Tensor TopPThreshold(const at::Tensor& probs, double mass);

}  // namespace rankherd
