// This file samples tokens and finds their log-probs under tensor parallelism.
#pragma once

#include "worker/ops/sampling.h"
#include "worker/parallel/process_group.h"

namespace rankherd {

// Samples as SampleTokens() does, from logits whose vocabulary is sharded over `ranks`. Each row is
// sampled by only one rank, so the ranks cannot disagree on a token.
at::Tensor SampleVocabParallel(const ProcessGroup& ranks, const at::Tensor& logits,
                               int64_t vocab_size, const at::Tensor& settings);

// Returns [rows, 1 + 2 * top] in f64. Each row has the log-prob of its entry in `tokens`, then the
// `top` most likely tokens, and then their log-probs.
at::Tensor ProbeVocabParallel(const ProcessGroup& ranks, const at::Tensor& logits,
                              int64_t vocab_size, const at::Tensor& tokens, int64_t top);

}  // namespace rankherd
