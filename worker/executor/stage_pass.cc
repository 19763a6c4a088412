#include "worker/executor/stage_pass.h"

#include <torch/csrc/autograd/autograd.h>

#include <functional>
#include <ranges>
#include <utility>

#include "absl/strings/str_cat.h"
#include "batch/batch_plan.h"
#include "batch/work_sizes.h"
#include "runtime/exception.h"
#include "runtime/trace.h"
#include "worker/memory/device.h"
#include "worker/ops/to_tensor.h"

namespace rankherd {
namespace {

BatchShare CheckAndShare(const ModelConfig& config, const DeviceMesh& mesh,
                         const wire::MicroBatch& batch) {
  ThrowIfError(CheckMicroBatch(batch, config.vocab_size, config.ropes.front().coordinates));
  if (config.head != Head::kScore)
    ThrowIfError(CheckSequenceLength(config, LongestSequenceIn(batch)));
  return ShareOfBatch(batch, mesh.shape, mesh.rank, config.window());
}

}  // namespace

StagePass::StagePass(const Weights& weights, const DeviceMesh& mesh, const wire::MicroBatch& batch,
                     const Pixels& pixels, double temperature, const BackwardState* backward)
    : weights_(weights),
      layout_(*weights.layout),
      mesh_(mesh),
      pixels_(pixels),
      temperature_(temperature),
      backward_(backward),
      decoder_(layout_, mesh),
      all_targets_(batch.target_tokens_size()),
      share_(CheckAndShare(layout_.config, mesh, batch)),
      context_(weights, mesh, batch, share_),
      tokens_(ToIndex(share_.batch.tokens(), mesh.device)),
      target_positions_(ToIndex(share_.batch.target_positions(), mesh.device)),
      images_(weights, mesh, batch, share_.batch),
      graphs_(layout_.blocks.size()),
      inputs_(layout_.blocks.size()) {}

void StagePass::RunStep(PipelineStep step) {
  const int stage = layout_.stage();
  const auto label = [&](std::string_view what) {
    return absl::StrCat("micro_batch.", step.micro_batch, what);
  };
  const auto values = [&](int to) {
    return images_.NeededFrom(to) ? images_.values() : at::Tensor();
  };
  const auto gradient = [&](int from) {
    return images_.NeededFrom(from) ? images_.gradient() : at::Tensor();
  };
  switch (step.kind) {
    case PipelineStep::Kind::kReceiveHidden:
      return Receive(stage - 1, values(stage), label(".stream"));
    case PipelineStep::Kind::kForward:
      return Forward();
    case PipelineStep::Kind::kSendHidden:
      return Send(stage + 1, values(stage + 1), label(".stream"));
    case PipelineStep::Kind::kReceiveGradient:
      return Receive(stage + 1, gradient(stage + 1), label(".gradient"));
    case PipelineStep::Kind::kBackward:
      return Backward();
    case PipelineStep::Kind::kSendGradient:
      return Send(stage - 1, gradient(stage), label(".gradient"));
  }
}

void StagePass::Send(int to, const at::Tensor& features, const std::string& label) {
  mesh_.pipeline.Send(std::exchange(carried_, {}), to, label);
  if (features.defined()) mesh_.pipeline.Send(features, to, label + ".images");
}

// Both stages have the micro-batch, so the receiver works out the shape and none is sent.
void StagePass::Receive(int from, const at::Tensor& features, const std::string& label) {
  const int64_t rows = tokens_.size(0) / (mesh_.shape.sp ? mesh_.shape.tp : 1);
  carried_ = at::empty({rows, layout_.config.hidden_size}, weights_.options());
  mesh_.pipeline.Receive(carried_, from, label);
  if (features.defined()) mesh_.pipeline.Receive(features, from, label + ".images");
}

at::Tensor StagePass::Compute(size_t block, const BlockParams& params,
                              const at::Tensor& input) const {
  const BlockLayout& own = layout_.blocks[block];
  const TraceSpan span("forward", own.name);
  ReportProgressOn(mesh_.device);
  if (own.in_tower()) return images_.RunBlock(block, params, input);
  if (block == layout_.head_block()) {
    const at::Tensor normed = decoder_.Head(params, input, target_positions_);
    return has_logits() ? normed : Decoder::Scalars(params, normed);
  }
  return decoder_.Layer(block, params, {input}, context_).Sum();
}

at::Tensor StagePass::ForwardBlock(size_t block, const at::Tensor& input) {
  const BlockParams params = blocks_->Fetch(block);
  if (!input.defined()) return {};
  const auto run = std::bind_front(&StagePass::Compute, this, block, std::cref(params));
  if (backward_ == nullptr || !layout_.blocks[block].needs_backward()) return run(input);
  if (backward_->settings.recompute) return run(inputs_[block] = input);
  return graphs_[block].emplace(TrainedParameters(block), params, input, run).output();
}

at::Tensor StagePass::BackwardBlock(size_t block, const at::Tensor& gradient) {
  const TraceSpan span("backward", layout_.blocks[block].name);
  const BlockParams params = blocks_->Fetch(block);
  const at::Tensor input = std::exchange(inputs_[block], {});
  std::optional<BlockGraph> graph = std::exchange(graphs_[block], std::nullopt);
  if (input.defined()) {
    graph.emplace(TrainedParameters(block), params, input,
                  std::bind_front(&StagePass::Compute, this, block, std::cref(params)));
  }
  at::Tensor found = graph ? graph->Backward(gradient, OpenGradient(block)) : at::Tensor();
  CloseGradient(block);
  return found;
}

std::span<const BlockLayout::Parameter> StagePass::TrainedParameters(size_t block) const {
  const std::optional<size_t> trained = layout_.TrainedWith(block);
  if (!trained) return {};
  return layout_.blocks[*trained].parameters;
}

BlockParams StagePass::OpenGradient(size_t block) const {
  const std::optional<size_t> trained = layout_.TrainedWith(block);
  if (!trained) return {};
  return {layout_.blocks[*trained], backward_->gradients.Open(*trained)};
}

void StagePass::CloseGradient(size_t block) const {
  const std::optional<size_t> trained = layout_.TrainedWith(block);
  if (!trained) return;
  backward_->settings.inspect(*trained, backward_->gradients.Open(*trained));
  backward_->gradients.Close(*trained);
}

void StagePass::Forward() {
  blocks_ =
      std::make_unique<BlockFetcher>(weights_, mesh_,
                                     backward_ != nullptr ? BlockFetcher::Pass::kForwardAndBackward
                                                          : BlockFetcher::Pass::kForward);
  if (layout_.stage() == 0) {
    images_.Encode(pixels_, std::bind_front(&StagePass::ForwardBlock, this));
    carried_ = decoder_.Embed(blocks_->Fetch(layout_.embedding_block), tokens_);
    images_.Embed(carried_);
  }
  for (const size_t block : layout_.path) {
    if (block > layout_.embedding_block)
      carried_ = images_.AddDeepStack(layout_.blocks[block], ForwardBlock(block, carried_));
  }
  if (!layout_.is_last_stage()) return;

  const at::Tensor own = has_logits() ? ComputeLogProbs() : carried_.detach();
  const at::Tensor own_targets = ToIndex(share_.targets, mesh_.device);
  logprobs_ = own.new_zeros({all_targets_})
                  .index_copy_(0, own_targets, own.narrow(0, 0, own_targets.size(0)));
}

at::Tensor StagePass::ComputeLogProbs() {
  const TraceSpan span("log-probs");
  target_logprobs_ = std::make_unique<TargetLogProbs>(
      decoder_, std::exchange(carried_, {}),
      blocks_->Fetch(layout_.unembedding_block()).Unembedding(),
      ToIndex(share_.batch.target_tokens(), mesh_.device),
      TargetLogProbs::Settings{.temperature = temperature_,
                               .with_entropy = backward_ != nullptr,
                               .chunk_elements = LogitChunkElements(mesh_.device.is_cuda())});
  return target_logprobs_->logprobs();
}

at::Tensor StagePass::LossBackward() {
  const std::unique_ptr<TargetLogProbs> target_logprobs = std::move(target_logprobs_);
  const at::Tensor logprobs = target_logprobs->logprobs().detach().requires_grad_();
  const at::Tensor entropy = target_logprobs->entropy().detach().requires_grad_();
  const std::vector<at::Tensor> by_target = torch::autograd::grad(
      {backward_->settings.loss(share_.batch, logprobs, entropy)}, {logprobs, entropy}, {},
      /*retain_graph=*/false, /*create_graph=*/false, /*allow_unused=*/true);
  const size_t block = layout_.unembedding_block();
  at::Tensor gradient =
      target_logprobs->Backward(by_target[0], OpenGradient(block).Unembedding(), by_target[1]);
  if (layout_.IsTiedCopy(block)) CloseGradient(block);
  return gradient;
}

at::Tensor StagePass::ValueLossBackward() const {
  const at::Tensor values = carried_.detach().requires_grad_();
  const at::Tensor gradient =
      torch::autograd::grad({backward_->settings.loss(share_.batch, values, {})}, {values}).front();
  // Every tensor-parallel rank computes the whole head, and their gradients are summed.
  return mesh_.tensor.rank() == 0 ? gradient : at::zeros_like(gradient);
}

void StagePass::Backward() {
  if (layout_.is_last_stage()) carried_ = has_logits() ? LossBackward() : ValueLossBackward();
  for (const size_t block : std::views::reverse(layout_.path)) {
    if (block <= layout_.embedding_block) break;
    images_.AddDeepStackBackward(layout_.blocks[block], carried_);
    carried_ = BackwardBlock(block, carried_);
  }
  if (layout_.stage() == 0 && layout_.blocks[layout_.embedding_block].needs_backward()) {
    decoder_.EmbedBackward(tokens_, images_.EmbedBackward(std::exchange(carried_, {})),
                           OpenGradient(layout_.embedding_block));
    CloseGradient(layout_.embedding_block);
    images_.EncodeBackward(std::bind_front(&StagePass::BackwardBlock, this));
  }
  blocks_.reset();
}

}  // namespace rankherd
