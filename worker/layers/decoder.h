// This file computes the layers of a decoder-only transformer. Training and generation share it.
#pragma once

#include <cstddef>
#include <string>

#include "worker/layers/sublayer.h"

namespace rankherd {

// Decoder computes one tensor-parallel rank's part of the model. `hidden` always means the hidden
// states, which tensor_parallel.h describes.
class Decoder {
 public:
  Decoder(const WeightLayout& layout, const DeviceMesh& mesh)
      : layout_(layout), mesh_(mesh), parallel_(mesh) {}

  const WeightLayout& layout() const { return layout_; }
  const ProcessGroup& ranks() const { return parallel_.ranks(); }

  // Looks up `tokens`, [tokens], in the vocabulary-parallel embedding, and returns hidden states.
  at::Tensor Embed(const BlockParams& embedding, const at::Tensor& tokens) const;
  // Adds the embedding's gradient to `gradients`, which are fp32.
  void EmbedBackward(const at::Tensor& tokens, const at::Tensor& hidden_gradient,
                     const BlockParams& gradients) const;

  // Runs one block, and returns the new hidden states. A dense layer is one block. An MoE layer is
  // two: its mixer, and then its experts.
  Residual Layer(size_t block, const BlockParams& layer, const Residual& hidden,
                 const PassContext& context) const;

  // Applies the final norm to the tokens at `rows`. Every rank gets the whole [rows, hidden]
  // result.
  at::Tensor Head(const BlockParams& head, const at::Tensor& hidden, const at::Tensor& rows) const;

  // Applies a value or score head in fp32. normed: [rows, hidden] -> [rows]
  static at::Tensor Scalars(const BlockParams& head, const at::Tensor& normed);

  // Returns logits / temperature in fp32. Sampling and training both use this, so that their
  // log-probs agree. Entries that only pad the vocabulary get a very negative logit.
  // normed: [rows, hidden] -> [rows, this rank's vocabulary]
  at::Tensor Logits(const at::Tensor& normed, const at::Tensor& unembedding,
                    double temperature) const;

  struct TokenRows {
    // `rows` has each token's index in this rank's shard of the vocabulary. `foreign` is true for a
    // token that is in another rank's shard, and its index is then valid but meaningless.
    at::Tensor rows;     // [tokens]
    at::Tensor foreign;  // [tokens, 1]
  };
  TokenRows RowsOf(const at::Tensor& tokens) const;

 private:
  NormForm norm() const { return {layout_.config.norm_eps, layout_.config.norm_offset}; }
  // Starts a sublayer, and returns the hidden states and their norm. If `weight` is undefined, the
  // sublayer has no norm before it.
  SumAndNorm Enter(const std::string& label, const Residual& hidden,
                   const at::Tensor& weight) const;
  // Applies the norm after a sublayer, unless `weight` is undefined.
  at::Tensor Leave(const at::Tensor& output, const at::Tensor& weight) const;

  const WeightLayout& layout_;
  const DeviceMesh mesh_;
  const TensorParallel parallel_;
};

}  // namespace rankherd
