// Takes tokens through the model and into its KV cache: whole prompts, or one for each sequence.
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

// Both passes return logits. All ranks of the mesh make one, and in the end call Finish().
class ModelRunner {
 public:
  struct Row {
    int32_t token;
    int64_t position;
    const DecodeScheduler::Held* prompt;
    // Its last place is that of `token`.
    const DecodeScheduler::Held* response;
  };

  // `graphs` counts only where a pass has no collective.
  ModelRunner(const Weights& weights, const DeviceMesh& mesh, KvCache cache, double temperature,
              bool graphs);

  // `held` says where each segment is stored. The logits are those after the tokens at `ends`.
  at::Tensor Prefill(const wire::MicroBatch& batch, const Pixels& pixels,
                     std::span<const DecodeScheduler::Held* const> held,
                     const std::vector<int64_t>& ends) const;

  at::Tensor Decode(std::span<const Row> rows);

  // Takes part in the passes that other replicas still need.
  void Finish() const;

 private:
  using AttendInLayer = absl::FunctionRef<at::Tensor(int64_t, const at::Tensor&, const at::Tensor&,
                                                     const at::Tensor&)>;

  // Up to the embedding. If another replica has images, this one goes through the tower too.
  std::unique_ptr<BlockFetcher> BeginPass(ImageFeatures* images = nullptr,
                                          const Pixels& pixels = {}) const;
  // The final norm of the tokens at `ends`. positions: [coordinates, tokens]. `images` may be null.
  at::Tensor Forward(BlockFetcher& blocks, const at::Tensor& tokens, const at::Tensor& positions,
                     const ImageFeatures* images, const at::Tensor& ends,
                     AttendInLayer attend) const;
  at::Tensor Logits(BlockFetcher& blocks, const at::Tensor& normed) const;

  // The tokens, their positions and their slots as [3, rows], and a page table as [2, rows, width].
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
