// This file defines the inputs and the state of a gated delta net, and the steps before its
// recurrence. The chunked form in delta_scan.h and the decoding step in delta_step.h share them.
//
// For each value head, a token turns the state S, [key_dim, value_dim], into
//
//   S' = decay * S + key * (beta * (value - decay * transpose(S) * key))
//
// and its output is transpose(S') * query.
#pragma once

#include "collectives/torch.h"
#include "models/layers/layer_spec.h"

namespace rankherd {

// All three tensors have one entry for each key head along their second axis, so any range of
// heads can be computed on its own.
struct DeltaInputs {
  int64_t heads() const { return tokens.size(1); }
  DeltaInputs Heads(int64_t first, int64_t end) const;

  const GatedDeltaSpec* spec;
  // A head has its query, its key, its values, its raw betas and its raw decays.
  at::Tensor tokens;       // [tokens, heads, spec->head_width()]
  at::Tensor convolution;  // [taps, heads, the width without the gates] in fp32
  at::Tensor decay;        // [2, heads, group] in fp32, with A_log and then dt_bias
};

// A CachedState is one layer's part of the states of all sequences.
struct CachedState {
  // The last inputs of each sequence: [slots, taps - 1, key heads, spec->head_width()].
  at::Tensor history;
  at::Tensor matrices;  // [value heads, slots, key_dim, value_dim] in fp32
};

// These are in fp32, and their leading axes are [windows, tokens, heads].
struct DeltaTerms {
  at::Tensor query;      // [..., key_dim]
  at::Tensor key;        // [..., key_dim]
  at::Tensor value;      // [..., group, value_dim]
  at::Tensor beta;       // [..., group]
  at::Tensor log_decay;  // [..., group]
};

// Applies the convolution, the norms and the gates to `windows`, each of which has taps - 1 earlier
// rows of `inputs.tokens` and then its own: [windows, taps - 1 + tokens, heads, width]. It is
// differentiable.
DeltaTerms TermsOf(const DeltaInputs& inputs, const at::Tensor& windows);

}  // namespace rankherd
