// StagePass takes one rank's share of one micro-batch forward and backward through the rank's
// pipeline stage.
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
#include "worker/executor/packed_context.h"
#include "worker/layers/decoder.h"
#include "worker/layers/target_logprobs.h"
#include "worker/parallel/block_fetcher.h"

namespace rankherd {

class StagePass {
 public:
  struct BackwardState {
    const BackwardPass& settings;
    GradientSum& gradients;
  };

  // All arguments must outlive this object. `backward` is null for a forward-only pass.
  StagePass(const Weights& weights, const DeviceMesh& mesh, const wire::MicroBatch& batch,
            const Pixels& pixels, double temperature, const BackwardState* backward);
  StagePass(const StagePass&) = delete;

  // Runs one step. Steps must come in the order of the stage's pipeline schedule.
  void RunStep(PipelineStep step);

  // Returns the log-prob of each target of the micro-batch, with 0 for targets that other
  // context-parallel ranks hold. It is defined only on the last stage, after the forward step.
  const at::Tensor& logprobs() const { return logprobs_; }

 private:
  void Forward();
  void Backward();
  bool has_logits() const { return layout_.config.head == Head::kLanguage; }
  at::Tensor ComputeLogProbs();
  // Each of these returns the gradient of the head block's output.
  at::Tensor LossBackward();
  at::Tensor ValueLossBackward() const;

  // Computes any block but the embedding. The head returns only the rows that have a target.
  at::Tensor Compute(size_t block, const BlockParams& params, const at::Tensor& input) const;
  // Given an undefined tensor, both return an undefined tensor, but still take part in the
  // collectives that gather the block's weights and reduce its gradient.
  at::Tensor ForwardBlock(size_t block, const at::Tensor& input);
  at::Tensor BackwardBlock(size_t block, const at::Tensor& gradient);
  // These three refer to the parameters that are trained when `block` is computed, if there are
  // any.
  std::span<const BlockLayout::Parameter> TrainedParameters(size_t block) const;
  BlockParams OpenGradient(size_t block) const;
  void CloseGradient(size_t block) const;

  // These transfer `carried_` between stages, followed by the image `features` if those are
  // defined.
  void Send(int to, const at::Tensor& features, const std::string& label);
  void Receive(int from, const at::Tensor& features, const std::string& label);

  const Weights& weights_;
  const WeightLayout& layout_;
  const DeviceMesh& mesh_;
  const Pixels& pixels_;
  const double temperature_;
  const BackwardState* const backward_;
  const Decoder decoder_;
  const int64_t all_targets_;
  const BatchShare share_;
  const PackedContext context_;
  const at::Tensor tokens_;
  const at::Tensor target_positions_;
  ImageFeatures images_;

  std::unique_ptr<BlockFetcher> blocks_;
  // The hidden states during forward, and their gradient during backward.
  at::Tensor carried_;
  // What each block saves for backward: its autograd graph or, with activation checkpointing, only
  // its input.
  std::vector<std::optional<BlockGraph>> graphs_;
  std::vector<at::Tensor> inputs_;
  std::unique_ptr<TargetLogProbs> target_logprobs_;
  at::Tensor logprobs_;
};

}  // namespace rankherd
