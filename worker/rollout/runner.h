// ModelRunner runs the forward passes of generation, and stores their keys and values in the KV
// cache.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "batch/decode_scheduler.h"
#include "rankherd/wire/rollout.pb.h"
#include "worker/executor/image_features.h"
#include "worker/layers/decoder.h"
#include "worker/parallel/block_fetcher.h"
#include "worker/rollout/cuda_graph_cache.h"
#include "worker/rollout/kv_cache.h"

namespace rankherd {

// Under ZeRO 3, all ranks of the mesh must run their passes together, each with Run() or RunIdle().
class ModelRunner {
 public:
  // A Span is `count` consecutive tokens of one sequence, starting at index `first`.
  struct Span {
    int32_t TokenAt(int64_t index) const;
    // Returns whether the span is one token of text, which can attend to the cache in place.
    bool IsDecoded() const;

    const wire::GenerationRequest* prompt;
    std::span<const int32_t> response;
    // The table ends with the span's own tokens.
    const BlockTable* table;
    int64_t first;
    int64_t count;
  };

  // `graphs` enables CUDA graphs for the passes that only decode. It is ignored if a pass needs
  // collectives, as it does with tensor parallelism or ZeRO 3.
  ModelRunner(const Weights& weights, const DeviceMesh& mesh, const DecodeScheduler::Limits& limits,
              bool graphs);

  KvCache& cache() { return cache_; }

  // Computes `spans`, and returns the logits of `outputs` at a temperature of 1.
  at::Tensor Run(std::span<const Span> spans, std::span<const DecodeScheduler::Output> outputs);

  // Joins ZeRO 3's all-gathers of weights for one pass of the other replicas. Returns false if none
  // of them has a pass to run.
  bool RunIdle() const;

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

  // Both return the logits of the tokens at `ends`. A pass has its rows first, and then its chunks.
  at::Tensor Decode(std::span<const Span> rows, const std::vector<int64_t>& ends);
  at::Tensor PrefillAndDecode(std::span<const Span> rows, std::span<const Span> chunks,
                              const std::vector<int64_t>& ends) const;

  // Returns two tensors: the tokens, positions and cache slots as [3, rows], and the page table's
  // pages and lengths as [2, rows, width]. If `padded` is set, the sizes are those of a graph.
  std::vector<at::Tensor> DecodeInputs(std::span<const Span> rows, bool padded) const;
  at::Tensor DecodeForward(BlockFetcher& blocks, at::TensorList inputs) const;
  // Discards the graphs if the weights or the cache are no longer where the graphs expect them.
  void DropStaleGraphs();

  const Weights& weights_;
  const DeviceMesh& mesh_;
  const Decoder decoder_;
  const Rotary rotary_;
  const bool uses_graphs_;
  KvCache cache_;
  std::optional<CudaGraphCache> graphs_;
  // The address and the size of each tensor that the graphs read in place.
  std::vector<std::pair<const void*, int64_t>> captured_;
};

}  // namespace rankherd
