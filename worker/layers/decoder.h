// The arithmetic of a decoder, the same for training and for generation.
#pragma once

#include <cstddef>
#include <string>

#include "absl/functional/function_ref.h"
#include "worker/layers/experts.h"
#include "worker/layers/rotary.h"
#include "worker/memory/weights.h"
#include "worker/parallel/tensor_parallel.h"

namespace rankherd {

// Takes queries [tokens, heads, dim] and keys and values [tokens, kv_heads, dim], and returns the
// queries' shape. It decides which token sees which.
using Attend =
    absl::FunctionRef<at::Tensor(const at::Tensor&, const at::Tensor&, const at::Tensor&)>;

// One tensor-parallel rank's part. `stream` is as tensor_parallel.h describes it.
class Decoder {
 public:
  Decoder(const WeightLayout& layout, const DeviceMesh& mesh)
      : layout_(layout), parallel_(mesh), experts_(layout, mesh) {}

  const WeightLayout& layout() const { return layout_; }
  const ProcessGroup& ranks() const { return parallel_.ranks(); }

  // tokens: [tokens] -> stream
  at::Tensor Embed(const BlockParams& embedding, const at::Tensor& tokens) const;
  // Adds to `gradients`, which are fp32.
  void EmbedBackward(const at::Tensor& tokens, const at::Tensor& stream_gradient,
                     const BlockParams& gradients) const;

  // For a layer's block, or that of its experts.
  at::Tensor Layer(size_t block, const BlockParams& layer, const at::Tensor& stream,
                   const Rotation& rotation, Attend attend) const;

  // The final norm of some of the tokens: [rows, hidden], on every rank.
  at::Tensor Head(const BlockParams& head, const at::Tensor& stream, const at::Tensor& rows) const;

  // logits / temperature in fp32, for the sampler and the trainer alike. Padding is very negative.
  // normed: [rows, hidden] -> [rows, this rank's vocabulary]
  at::Tensor Logits(const at::Tensor& normed, const at::Tensor& unembedding,
                    double temperature) const;

  struct TokenRows {
    // In this rank's part of the vocabulary. Any valid row for a token that is foreign.
    at::Tensor rows;     // [tokens]
    at::Tensor foreign;  // [tokens, 1]
  };
  TokenRows RowsOf(const at::Tensor& tokens) const;

 private:
  Operand Norm(const at::Tensor& x, const at::Tensor& weight) const;
  at::Tensor SelfAttention(const std::string& label, const BlockParams& layer,
                           const at::Tensor& stream, const Rotation& rotation, Attend attend) const;
  at::Tensor GatedMlp(const std::string& label, const BlockParams& layer,
                      const at::Tensor& stream) const;

  const WeightLayout& layout_;
  const TensorParallel parallel_;
  const ExpertMixture experts_;
};

}  // namespace rankherd
