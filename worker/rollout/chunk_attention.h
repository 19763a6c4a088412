// This file computes attention for chunked prefill. A chunk's tokens attend causally to each other,
// and to all earlier tokens of their sequence, which are in the KV cache.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "worker/layers/attention_kernel.h"
#include "worker/ops/heads.h"

namespace rankherd {

// ChunkAttention is built once for a pass, and then serves every layer.
class ChunkAttention {
 public:
  struct Chunk {
    int64_t tokens;
    // The cache slots of the tokens that precede the chunk.
    std::vector<int64_t> context;
  };

  ChunkAttention(const std::vector<Chunk>& chunks, at::Device device);

  // `inputs` has the tokens of all chunks, in order. A chunk's context may include the tokens of
  // another chunk, so all of them must already be stored in `cache`.
  at::Tensor operator()(const CachedLayer& cache, const AttentionInputs& inputs) const;

 private:
  AttentionKernel within_chunks_;
  // These three describe the chunks that have a context. They are unset if there are none.
  std::optional<AttentionKernel> over_contexts_;
  at::Tensor queries_;
  at::Tensor slots_;
};

}  // namespace rankherd
