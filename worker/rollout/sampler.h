// Draws the next token of each sequence.
#pragma once

#include "collectives/torch.h"
#include "rankherd/wire/rollout.pb.h"
#include "worker/parallel/process_group.h"

namespace rankherd {

// Inverts each row's cumulative distribution, after top-k and then top-p, at that row's uniform
// number. So a row's token depends on no other row. Tokens as likely as the last one kept are kept
// too, and the others in `probs` become 0.
// probs: [rows, vocab]; uniforms: [rows], f64, in [0, 1) -> [rows, 1]
at::Tensor SampleTokens(const at::Tensor& probs, const at::Tensor& uniforms,
                        const wire::Sampling& sampling);

// The same from each tensor-parallel rank's part of the logits. Each row is drawn by one rank, so
// the ranks cannot disagree on a token. Returns [rows, 2], f64: the token and its log-prob. It may
// overwrite the logits. A top-k of 1 is greedy: it takes the first of the largest logits, as
// transformers does without sampling.
at::Tensor SampleTogether(const ProcessGroup& ranks, const at::Tensor& logits, int64_t vocab_size,
                          const at::Tensor& uniforms, const wire::Sampling& sampling);

}  // namespace rankherd
