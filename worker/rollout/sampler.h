// This file samples the next token of each sequence.
#pragma once

#include "collectives/torch.h"
#include "rankherd/wire/rollout.pb.h"
#include "worker/parallel/process_group.h"

namespace rankherd {

// Applies top-k, top-p and min-p in that order, and samples each row by inverting its CDF at the
// row's uniform number. So a row's token does not depend on any other row. Tokens that tie with the
// last token kept are kept too, and the filtered entries of `probs` are set to 0. probs: [rows,
// vocab]; uniforms: [rows], f64, in [0, 1) -> [rows, 1]
at::Tensor SampleTokens(const at::Tensor& probs, const at::Tensor& uniforms,
                        const wire::Sampling& sampling);

// Samples as SampleTokens() does, from logits whose vocabulary is sharded over the tensor-parallel
// `ranks`. Returns [rows, 2] in f64: each token and its log-prob. Each row is sampled by only one
// rank, so the ranks cannot disagree on a token. The function may overwrite `logits`. A top-k of 1
// is greedy decoding, which takes the first of the largest logits, as transformers does.
at::Tensor SampleVocabParallel(const ProcessGroup& ranks, const at::Tensor& logits,
                               int64_t vocab_size, const at::Tensor& uniforms,
                               const wire::Sampling& sampling);

}  // namespace rankherd
