// One rank's share of one micro-batch, on its way through the rank's stage and back.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "batch/batch_share.h"
#include "sharding/pipeline.h"
#include "worker/executor/block_graph.h"
#include "worker/executor/executor.h"
#include "worker/executor/image_features.h"
#include "worker/layers/packed_attention.h"
#include "worker/layers/target_logprobs.h"
#include "worker/parallel/block_fetcher.h"

namespace rankherd {

class StagePass {
 public:
  struct Learning {
    const BackwardPass& settings;
    GradientSum& gradients;
  };

  // All of its arguments must outlive it. `learning` is null if it only runs forward.
  StagePass(const Weights& weights, const DeviceMesh& mesh, const wire::MicroBatch& batch,
            const Pixels& pixels, double temperature, const Learning* learning);
  StagePass(const StagePass&) = delete;

  // In the order of the stage's schedule.
  void Take(PipelineStep step);

  // Once it has run forward on the last stage: for each of the micro-batch's targets, with 0 for
  // those of other context ranks.
  const at::Tensor& logprobs() const { return logprobs_; }

 private:
  void Forward();
  void Backward();
  at::Tensor LossBackward();

  // For every block but the embedding. The head keeps only the rows that have a target.
  at::Tensor Compute(size_t block, const BlockParams& params, const at::Tensor& input) const;
  // An undefined tensor passes through both, and the block's collectives are joined all the same.
  at::Tensor ForwardBlock(size_t block, const at::Tensor& input);
  at::Tensor BackwardBlock(size_t block, const at::Tensor& gradient);
  BlockParams OpenGradient(size_t block) const;
  void CloseGradient(size_t block) const;

  // `carried_`, and `features` with it if they are defined.
  void Send(int to, const at::Tensor& features, const std::string& label);
  void Receive(int from, const at::Tensor& features, const std::string& label);

  const Weights& weights_;
  const WeightLayout& layout_;
  const DeviceMesh& mesh_;
  const Pixels& pixels_;
  const double temperature_;
  const Learning* const learning_;
  const Decoder decoder_;
  const int64_t all_targets_;
  const BatchShare share_;
  const PackedAttention attention_;
  const Rotation rotation_;
  const at::Tensor tokens_;
  const at::Tensor target_positions_;
  ImageFeatures images_;

  std::unique_ptr<BlockFetcher> blocks_;
  // The stream on the way forward, and its gradient on the way back.
  at::Tensor carried_;
  // By block, between forward and backward: its graph, or to make that again, its input.
  std::vector<std::optional<BlockGraph>> graphs_;
  std::vector<at::Tensor> inputs_;
  std::unique_ptr<TargetLogProbs> scores_;
  at::Tensor logprobs_;
};

}  // namespace rankherd
