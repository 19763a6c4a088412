// This file computes attention for chunked prefill. A chunk's tokens attend causally to each other,
// and to the earlier tokens of their sequence, which are in the KV cache.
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
    // The cache slots of the sequence's tokens, up to the chunk's last. With a window, those that
    // it does not reach may be left out.
    std::vector<int64_t> slots;
  };

  ChunkAttention(const std::vector<Chunk>& chunks, std::optional<int64_t> window,
                 at::Device device);

  // `inputs` has the tokens of all chunks, in order. A chunk's context may include the tokens of
  // another chunk, so all of them must already be stored in `cache`.
  at::Tensor operator()(const CachedLayer& cache, const AttentionInputs& inputs) const;

 private:
  // Without a window, the chunks attend to themselves, and are then merged with their attention to
  // the cache. With one, they read all keys from the cache, their own too.
  std::optional<AttentionKernel> within_chunks_;
  // These describe the chunks that read the cache. They are unset if there are none.
  std::optional<AttentionKernel> over_cache_;
  at::Tensor queries_;
  at::Tensor slots_;
};

}  // namespace rankherd
