#include "worker/model/executor.h"

#include <c10/core/AutogradState.h>
#include <torch/csrc/autograd/autograd.h>

#include <functional>
#include <optional>

#include "common/exception.h"
#include "common/trace.h"
#include "plan/batch_plan.h"
#include "worker/model/decoder.h"
#include "worker/model/device.h"
#include "worker/model/packed_attention.h"
#include "worker/model/target_scores.h"
#include "worker/parallel/block_fetcher.h"

namespace rankherd {
namespace {

BatchShare CheckAndShare(const ModelConfig& config, const DeviceMesh& mesh,
                         const wire::MicroBatch& batch) {
  ThrowIfError(CheckMicroBatch(batch, config.vocab_size,
                               std::max<int>(1, static_cast<int>(config.rope.sections.size()))));
  return ShareOfBatch(batch, mesh.shape, mesh.rank);
}

// A rank's share of a micro-batch on its device, and each block's function of its parameters and
// its input.
class BlockFunctions {
 public:
  BlockFunctions(const Weights& weights, const DeviceMesh& mesh, const wire::MicroBatch& batch)
      : device_(mesh.device),
        decoder_(*weights.layout, mesh),
        all_targets_(batch.target_tokens_size()),
        share_(CheckAndShare(layout().config, mesh, batch)),
        attention_(share_, mesh.context, device_),
        rotation_(
            Rotary(layout().config.rope, weights.options())
                .At(ToIndex(share_.batch.positions(), device_).view({batch.coordinates(), -1}))),
        tokens_(ToIndex(share_.batch.tokens(), device_)),
        target_positions_(ToIndex(share_.batch.target_positions(), device_)),
        target_tokens_(ToIndex(share_.batch.target_tokens(), device_)),
        own_targets_(ToIndex(share_.targets, device_)) {}

  const WeightLayout& layout() const { return decoder_.layout(); }
  const wire::MicroBatch& share() const { return share_.batch; }

  at::Tensor Embed(const BlockParams& params) const { return decoder_.Embed(params, tokens_); }
  void EmbedBackward(const at::Tensor& gradient, const BlockParams& gradients) const {
    decoder_.EmbedBackward(tokens_, gradient, gradients);
  }

  // For every block but the embedding. The head keeps only the rows that have a target.
  at::Tensor Run(size_t block, const BlockParams& params, const at::Tensor& stream) const {
    const TraceSpan span("forward", layout().blocks[block].name);
    ReportProgressOn(device_);
    if (block == layout().head_block()) return decoder_.Head(params, stream, target_positions_);
    return decoder_.Layer(block, params, stream, rotation_,
                          std::bind_front(std::cref(attention_), layout().blocks[block].name));
  }

  TargetScores Score(const at::Tensor& normed, const BlockParams& params,
                     TargetScores::Settings settings) const {
    const TraceSpan span("log-probs");
    return {decoder_, normed, params.Unembedding(), target_tokens_, settings};
  }

  at::Tensor AmongAllTargets(const at::Tensor& values) const {
    return values.new_zeros({all_targets_})
        .index_copy_(0, own_targets_, values.narrow(0, 0, own_targets_.size(0)));
  }

 private:
  const at::Device device_;
  const Decoder decoder_;
  const int64_t all_targets_;
  const BatchShare share_;
  const PackedAttention attention_;
  const Rotation rotation_;
  const at::Tensor tokens_;
  const at::Tensor target_positions_;
  const at::Tensor target_tokens_;
  const at::Tensor own_targets_;
};

// One block's autograd graph, cut off from its neighbours'.
class BlockGraph {
 public:
  BlockGraph(const BlockFunctions& functions, size_t block, const BlockParams& params,
             const at::Tensor& input) {
    for (const BlockLayout::Parameter& parameter : functions.layout().blocks[block].parameters) {
      if (parameter.id == Param::kUnembedding) continue;  // TargetScores differentiates that.
      ids_.push_back(parameter.id);
      leaves_.push_back(params[parameter.id].requires_grad_());
    }
    leaves_.push_back(input.detach().requires_grad_());
    output_ = functions.Run(block, params, leaves_.back());
  }

  at::Tensor output() const { return output_.detach(); }

  // Adds to the block's gradients, and returns that of its input.
  at::Tensor Backward(const at::Tensor& output_gradient, const BlockParams& gradients) const {
    ReportProgressOn(output_.device());
    // Linear() adds to these itself.
    for (size_t i = 0; i < ids_.size(); ++i) leaves_[i].mutable_grad() = gradients[ids_[i]];
    // Of the ranks that have the bias of a sum over them, only one adds it.
    const std::vector<at::Tensor> found =
        torch::autograd::grad({output_}, leaves_, {output_gradient}, /*retain_graph=*/false,
                              /*create_graph=*/false, /*allow_unused=*/true);
    for (size_t i = 0; i < ids_.size(); ++i) {
      if (found[i].defined()) gradients[ids_[i]].add_(found[i]);
    }
    return found.back();
  }

 private:
  std::vector<Param> ids_;
  // The parameters, then the input.
  std::vector<at::Tensor> leaves_;
  at::Tensor output_;
};

}  // namespace

wire::LogProbs ReportLogProbs(const DeviceMesh& mesh, at::TensorList by_micro_batch) {
  mesh.Settle();
  wire::LogProbs logprobs;
  if (mesh.tensor.rank() > 0 || by_micro_batch.empty()) return logprobs;
  const at::Tensor host = at::cat(by_micro_batch).cpu();
  const float* first = host.const_data_ptr<float>();
  logprobs.mutable_values()->Add(first, first + host.numel());
  return logprobs;
}

wire::LogProbs ComputeLogProbs(const Weights& weights, const DeviceMesh& mesh,
                               const wire::LogProbsRequest& request) {
  std::vector<at::Tensor> logprobs;
  for (const wire::MicroBatch& batch : request.micro_batches()) {
    const BlockFunctions functions(weights, mesh, batch);
    BlockFetcher blocks(weights, mesh.replicas, BlockFetcher::Pass::kForward);
    at::Tensor stream = functions.Embed(blocks.Fetch(0));
    for (size_t block = 1; block < weights.blocks.size(); ++block)
      stream = functions.Run(block, blocks.Fetch(block), stream);
    const TargetScores scores = functions.Score(
        stream, blocks.Fetch(weights.layout->unembedding_block()), {request.temperature()});
    logprobs.push_back(functions.AmongAllTargets(scores.logprobs()));
  }
  return ReportLogProbs(mesh, logprobs);
}

at::Tensor ForwardAndBackward(const Weights& weights, const DeviceMesh& mesh,
                              const wire::MicroBatch& batch, const BackwardPass& pass,
                              GradientSum& gradients) {
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  const WeightLayout& layout = *weights.layout;
  const BlockFunctions functions(weights, mesh, batch);
  BlockFetcher blocks(weights, mesh.replicas, BlockFetcher::Pass::kForwardAndBackward);
  const auto open = [&](size_t block) {
    return BlockParams(layout.blocks[block], gradients.Open(block));
  };
  const auto close = [&](size_t block) {
    pass.inspect(block, gradients.Open(block));
    gradients.Close(block);
  };

  std::vector<at::Tensor> inputs(layout.blocks.size());
  std::vector<std::optional<BlockGraph>> graphs(layout.blocks.size());
  at::Tensor stream = functions.Embed(blocks.Fetch(0));
  for (size_t block = 1; block <= layout.head_block(); ++block) {
    const BlockParams params = blocks.Fetch(block);
    inputs[block] = stream;
    stream = pass.recompute ? functions.Run(block, params, stream)
                            : graphs[block].emplace(functions, block, params, stream).output();
  }

  TargetScores scores = functions.Score(stream, blocks.Fetch(layout.unembedding_block()),
                                        {.temperature = pass.temperature, .with_entropy = true});
  const at::Tensor logprobs = scores.logprobs().detach().requires_grad_();
  const at::Tensor entropy = scores.entropy().detach().requires_grad_();
  const std::vector<at::Tensor> by_target = torch::autograd::grad(
      {pass.loss(functions.share(), logprobs, entropy)}, {logprobs, entropy}, {},
      /*retain_graph=*/false, /*create_graph=*/false, /*allow_unused=*/true);
  at::Tensor gradient =
      scores.Backward(by_target[0], open(layout.unembedding_block()).Unembedding(), by_target[1]);

  for (size_t block = layout.head_block(); block >= 1; --block) {
    const TraceSpan span("backward", layout.blocks[block].name);
    const BlockParams params = blocks.Fetch(block);
    const at::Tensor input = std::exchange(inputs[block], {});
    std::optional<BlockGraph> graph = std::exchange(graphs[block], std::nullopt);
    if (!graph) graph.emplace(functions, block, params, input);
    gradient = graph->Backward(gradient, open(block));
    close(block);
  }
  functions.EmbedBackward(gradient, open(0));
  close(0);
  return functions.AmongAllTargets(scores.logprobs());
}

}  // namespace rankherd
