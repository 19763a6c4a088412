// This file samples the next token of each sequence under tensor parallelism.
#pragma once

#include "worker/ops/sampling.h"
#include "worker/parallel/process_group.h"

namespace rankherd {

// Samples as SampleTokens() does, from logits whose vocabulary is sharded over `ranks`. Each row is
// sampled by only one rank, so the ranks cannot disagree on a token.
at::Tensor SampleVocabParallel(const ProcessGroup& ranks, const at::Tensor& logits,
                               int64_t vocab_size, const at::Tensor& settings);

}  // namespace rankherd
