// Attention within a micro-batch: a token sees its segment's parent, then its own segment causally.
#pragma once

#include <cstdint>
#include <vector>

#include "collectives/torch.h"
#include "rankherd/wire/batch.pb.h"

namespace rankherd {

// Plans once for a micro-batch, and serves every layer. Differentiable.
//
// The tokens are gathered into rectangular tiles, each of which is one kernel call: a segment with
// no parent by itself, and all children of one parent side by side. Children are padded at their
// ends, where causality hides the padding from every real token.
class PackedAttention {
 public:
  PackedAttention(const wire::MicroBatch& batch, at::TensorOptions options);

  at::Tensor operator()(const at::Tensor& query, const at::Tensor& key,
                        const at::Tensor& value) const;

 private:
  struct Tile {
    int64_t rows;
    // [queries, keys], additive. Undefined where plain causal attention will do.
    at::Tensor mask;
  };

  std::vector<Tile> tiles_;
  // The tokens of all tiles, and how many of them each tile has.
  at::Tensor query_tokens_;
  at::Tensor key_tokens_;
  std::vector<int64_t> query_counts_;
  std::vector<int64_t> key_counts_;
  // For each token, its place in query_tokens_.
  at::Tensor places_;
};

}  // namespace rankherd
