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
#include "worker/layers/rotary.h"
#include "worker/ops/draw_settings.h"
#include "worker/parallel/block_fetcher.h"
#include "worker/rollout/cuda_graph_cache.h"
#include "worker/rollout/kv_cache.h"
#include "worker/rollout/token_span.h"

namespace rankherd {

// Under ZeRO 3, all ranks of the mesh must run their passes together, each with Run() or RunIdle().
class ModelRunner {
 public:
  using Span = TokenSpan;

  // A Draw samples a token from the logits of the token at `place`.
  struct Draw {
    DecodeScheduler::Output place;
    DrawSettings settings;
  };

  // A Probe asks for the log-prob of `token` under the logits at `place`. A negative token is the
  // complement of the index of one of the pass's draws.
  struct Probe {
    DecodeScheduler::Output place;
    int64_t token;
  };

  // Both tensors are f64 on the device, and are valid until the next pass.
  struct Outputs {
    // Each draw's token and log-prob, as [draws, 2].
    at::Tensor drawn;
    // The result of ProbeVocabParallel(). It is undefined if the pass has no probe.
    at::Tensor probed = {};
  };

  // `graphs` asks for CUDA graphs in the passes that only decode. If they cannot be used, the
  // runner logs why, and launches each kernel itself.
  ModelRunner(const Weights& weights, const DeviceMesh& mesh, CachePlan plan,
              const CacheLimits& limits, bool graphs);

  KvCache& cache() { return cache_; }
  const KvCache& cache() const { return cache_; }

  bool uses_graphs() const { return uses_graphs_; }

  // Enqueues a pass that computes `spans`. Each probe also finds the `top` most likely tokens, and
  // a pass with probes uses no graph.
  Outputs Run(std::span<const Span> spans, std::span<const Draw> draws,
              std::span<const Probe> probes, int64_t top);

  // Frees the KV cache. The weights may move in memory until the next pass.
  void Release();

  // Joins ZeRO 3's all-gathers of weights for one pass of the other replicas. Returns false if none
  // of them has a pass to run.
  bool RunIdle() const;

 private:
  // Starts a pass, and runs everything that precedes the embedding. If only another replica has
  // images, this rank still joins the all-gathers of the vision tower's weights.
  std::unique_ptr<BlockFetcher> BeginPass(ImageFeatures* images = nullptr,
                                          const Pixels& pixels = {}) const;
  // `positions` is [coordinates, tokens].
  std::vector<Rotation> RotationsAt(const at::Tensor& positions) const;
  // Runs the decoder, and returns the final-normed hidden states of the tokens at `ends`. `images`
  // may be null.
  at::Tensor Forward(BlockFetcher& blocks, const at::Tensor& tokens, const ImageFeatures* images,
                     const at::Tensor& ends, const PassContext& context) const;
  at::Tensor UnembeddingIn(BlockFetcher& blocks) const;
  at::Tensor Sample(const at::Tensor& unembedding, const at::Tensor& normed,
                    const at::Tensor& settings) const;
  at::Tensor RunProbes(const at::Tensor& unembedding, const at::Tensor& normed,
                       const at::Tensor& tokens, int64_t top) const;

  // Both compute the logits of the tokens at `ends`. A pass has its rows first, and then its
  // chunks. `ends` has one entry for each of `settings`, and then one for each of `probed`.
  at::Tensor Decode(std::span<const Span> rows, std::vector<int64_t> ends,
                    std::vector<DrawSettings> settings);
  Outputs PrefillAndDecode(std::span<const Span> rows, std::span<const Span> chunks,
                           const std::vector<int64_t>& ends,
                           const std::vector<DrawSettings>& settings,
                           const std::vector<int64_t>& probed, int64_t top) const;

  // The inputs are the rows to sample from, their settings, and then the tensors of
  // CachedContext::DescribeRows().
  at::Tensor DecodeAndSample(BlockFetcher& blocks, at::TensorList inputs) const;
  // Discards the graphs if the weights or the cache are no longer where the graphs expect them.
  void DropStaleGraphs();

  const Weights& weights_;
  const DeviceMesh& mesh_;
  const Decoder decoder_;
  const std::vector<Rotary> rotaries_;
  const bool uses_graphs_;
  KvCache cache_;
  std::optional<CudaGraphCache> graphs_;
  // The address and the size of each tensor that the graphs read in place.
  std::vector<std::pair<const void*, int64_t>> captured_;
  bool was_released_ = false;
  // With graphs, this has the tokens that the latest pass drew, on the device.
  at::Tensor last_drawn_;
};

}  // namespace rankherd
