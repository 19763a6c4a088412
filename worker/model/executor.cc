#include "worker/model/executor.h"

#include <c10/core/AutogradState.h>
#include <torch/csrc/autograd/autograd.h>

#include <optional>

#include "common/exception.h"
#include "plan/batch_plan.h"
#include "worker/model/decoder.h"
#include "worker/model/device.h"
#include "worker/model/packed_attention.h"
#include "worker/model/target_scores.h"

namespace rankherd {
namespace {

PackedAttention CheckAndPlanAttention(const Weights& weights, const wire::MicroBatch& batch) {
  ThrowIfError(CheckMicroBatch(batch, weights.config.vocab_size));
  return {batch, weights.options()};
}

// A micro-batch on a model's device, and each block's function of its parameters and its input.
class BlockFunctions {
 public:
  BlockFunctions(const Weights& weights, const wire::MicroBatch& batch)
      : weights_(weights),
        attention_(CheckAndPlanAttention(weights, batch)),
        rotary_(weights.config.rope, Index(batch.positions()),
                weights.blocks.front().scalar_type()),
        tokens_(Index(batch.tokens())),
        target_positions_(Index(batch.target_positions())),
        target_tokens_(Index(batch.target_tokens())) {}

  const at::Tensor& tokens() const { return tokens_; }

  at::Tensor Embed() const { return weights_.Embedding().index_select(0, tokens_); }

  // For every block but the embedding. The head keeps only the rows that have a target.
  at::Tensor Run(size_t block, const BlockParams& params, const at::Tensor& hidden) const {
    ReportProgressOn(hidden.device());
    if (block + 1 < weights_.blocks.size())
      return DecoderLayer(weights_.config, params, hidden, rotary_, attention_);
    return FinalNorm(weights_.config, params, hidden.index_select(0, target_positions_));
  }

  TargetScores Score(const at::Tensor& normed, double temperature) const {
    return {normed, weights_.Unembedding(), target_tokens_, temperature};
  }

 private:
  at::Tensor Index(const google::protobuf::RepeatedField<int32_t>& values) const {
    return ToIndex(values, weights_.options().device());
  }

  const Weights& weights_;
  const PackedAttention attention_;
  const Rotary rotary_;
  const at::Tensor tokens_;
  const at::Tensor target_positions_;
  const at::Tensor target_tokens_;
};

// One block's autograd graph, cut off from its neighbours'.
class BlockGraph {
 public:
  BlockGraph(const BlockFunctions& functions, const Weights& weights, size_t block,
             const at::Tensor& input) {
    const BlockParams params = weights.Block(block);
    for (const BlockLayout::Parameter& parameter : weights.layout[block].parameters) {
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
    const std::vector<at::Tensor> found =
        torch::autograd::grad({output_}, leaves_, {output_gradient});
    for (size_t i = 0; i < ids_.size(); ++i) gradients[ids_[i]].add_(found[i]);
    return found.back();
  }

 private:
  std::vector<Param> ids_;
  // The parameters, then the input.
  std::vector<at::Tensor> leaves_;
  at::Tensor output_;
};

}  // namespace

void AppendLogProbs(wire::LogProbs& logprobs, const at::Tensor& values) {
  const at::Tensor host = values.cpu().contiguous();
  const float* first = host.const_data_ptr<float>();
  logprobs.mutable_values()->Add(first, first + host.numel());
}

wire::LogProbs ComputeLogProbs(const Weights& weights, const wire::LogProbsRequest& request) {
  wire::LogProbs logprobs;
  for (const wire::MicroBatch& batch : request.micro_batches()) {
    const BlockFunctions functions(weights, batch);
    at::Tensor hidden = functions.Embed();
    for (size_t block = 1; block < weights.blocks.size(); ++block) {
      hidden = functions.Run(block, weights.Block(block), hidden);
    }
    AppendLogProbs(logprobs, functions.Score(hidden, request.temperature()).logprobs());
  }
  return logprobs;
}

at::Tensor ForwardAndBackward(const Weights& weights, const wire::MicroBatch& batch,
                              const BackwardPass& pass, Weights& gradients) {
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  const BlockFunctions functions(weights, batch);
  const size_t blocks = weights.blocks.size();

  std::vector<at::Tensor> inputs(blocks);
  std::vector<std::optional<BlockGraph>> graphs(blocks);
  at::Tensor hidden = functions.Embed();
  for (size_t block = 1; block < blocks; ++block) {
    inputs[block] = hidden;
    hidden = pass.recompute ? functions.Run(block, weights.Block(block), hidden)
                            : graphs[block].emplace(functions, weights, block, hidden).output();
  }

  TargetScores scores = functions.Score(hidden, pass.temperature);
  const at::Tensor logprobs = scores.logprobs().detach().requires_grad_();
  at::Tensor gradient = torch::autograd::grad({pass.loss(logprobs)}, {logprobs}).front();
  gradient = scores.Backward(gradient, gradients.Unembedding());

  for (size_t block = blocks - 1; block >= 1; --block) {
    const at::Tensor input = std::exchange(inputs[block], {});
    std::optional<BlockGraph> graph = std::exchange(graphs[block], std::nullopt);
    if (!graph) graph.emplace(functions, weights, block, input);
    gradient = graph->Backward(gradient, gradients.Block(block));
    pass.block_done(block);
  }
  gradients.Embedding().index_add_(0, functions.tokens(), gradient.to(at::kFloat));
  pass.block_done(0);
  return scores.logprobs();
}

}  // namespace rankherd
