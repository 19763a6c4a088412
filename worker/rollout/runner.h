// ModelRunner runs the prefill and decode passes of generation, and stores their keys and values in
// the KV cache.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "batch/decode_scheduler.h"
#include "rankherd/wire/batch.pb.h"
#include "worker/executor/image_features.h"
#include "worker/layers/decoder.h"
#include "worker/parallel/block_fetcher.h"
#include "worker/rollout/cuda_graph_cache.h"
#include "worker/rollout/kv_cache.h"

namespace rankherd {

// Prefill() and Decode() return logits. Every rank of the mesh must create a runner, and call
// Finish() when it has no sequences left.
class ModelRunner {
 public:
  struct Row {
    int32_t token;
    int64_t position;
    const DecodeScheduler::CachedTokens* prompt;
    // The response's pages. Their last slot is reserved for `token`.
    const DecodeScheduler::CachedTokens* response;
  };

  // `graphs` enables CUDA graphs for decoding. It is ignored if a pass needs collectives, as it
  // does with tensor parallelism or ZeRO 3.
  ModelRunner(const Weights& weights, const DeviceMesh& mesh, KvCache cache, double temperature,
              bool graphs);

  // Runs whole segments through the model, and returns the next-token logits at the token indices
  // `ends`. `held` gives the cache pages of each segment.
  at::Tensor Prefill(const wire::MicroBatch& batch, const Pixels& pixels,
                     std::span<const DecodeScheduler::CachedTokens* const> held,
                     const std::vector<int64_t>& ends) const;

  at::Tensor Decode(std::span<const Row> rows);

  // Keeps joining ZeRO 3's all-gathers of weights until all other replicas have finished too.
  void Finish() const;

 private:
  using AttendInLayer = absl::FunctionRef<at::Tensor(int64_t, const at::Tensor&, const at::Tensor&,
                                                     const at::Tensor&)>;

  // Starts a pass, and runs everything that precedes the embedding. If only another replica has
  // images, this rank still joins the all-gathers of the vision tower's weights.
  std::unique_ptr<BlockFetcher> BeginPass(ImageFeatures* images = nullptr,
                                          const Pixels& pixels = {}) const;
  // Runs the decoder, and returns the final-normed hidden states of the tokens at `ends`.
  // `positions` is [coordinates, tokens], and `images` may be null.
  at::Tensor Forward(BlockFetcher& blocks, const at::Tensor& tokens, const at::Tensor& positions,
                     const ImageFeatures* images, const at::Tensor& ends,
                     AttendInLayer attend) const;
  at::Tensor Logits(BlockFetcher& blocks, const at::Tensor& normed) const;

  // Returns two tensors: the tokens, positions and cache slots as [3, rows], and the page table's
  // pages and lengths as [2, rows, width].
  std::vector<at::Tensor> DecodeInputs(std::span<const Row> rows) const;
  at::Tensor DecodeForward(BlockFetcher& blocks, at::TensorList inputs) const;

  const Weights& weights_;
  const DeviceMesh& mesh_;
  const Decoder decoder_;
  const Rotary rotary_;
  const KvCache cache_;
  const double temperature_;
  std::optional<CudaGraphCache> graphs_;
};

}  // namespace rankherd
