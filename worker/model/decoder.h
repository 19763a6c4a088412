// The arithmetic of a Llama, Qwen2 or Qwen3 decoder, the same for training and for generation.
#pragma once

#include "absl/functional/function_ref.h"
#include "worker/model/weights.h"

namespace rankherd {

class Rotary {
 public:
  // positions: [tokens]
  Rotary(const Rope& rope, const at::Tensor& positions, at::ScalarType type);

  // x: [tokens, heads, dim]
  at::Tensor Apply(const at::Tensor& x) const;

 private:
  at::Tensor cos_;  // [tokens, 1, dim]
  at::Tensor sin_;  // Likewise, with its first half negated.
};

// Takes queries [tokens, heads, dim] and keys and values [tokens, kv_heads, dim], and returns the
// queries' shape. It decides which token sees which.
using Attend =
    absl::FunctionRef<at::Tensor(const at::Tensor&, const at::Tensor&, const at::Tensor&)>;

// hidden: [tokens, hidden]
at::Tensor DecoderLayer(const ModelConfig& config, const BlockParams& layer,
                        const at::Tensor& hidden, const Rotary& rotary, Attend attend);

at::Tensor FinalNorm(const ModelConfig& config, const BlockParams& head, const at::Tensor& hidden);

// log_softmax(logits / temperature) in fp32, for the sampler and the trainer alike.
// normed: [rows, hidden] -> [rows, vocab]
at::Tensor VocabularyLogProbs(const at::Tensor& normed, const at::Tensor& unembedding,
                              double temperature);

}  // namespace rankherd
