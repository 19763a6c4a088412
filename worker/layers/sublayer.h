// This file declares the forward pass of each kind of sublayer, and what those need from the pass
// that they are part of. Training and generation share them. models/layers describes the same kinds
// without tensors.
#pragma once

#include <string>

#include "worker/memory/weights.h"
#include "worker/ops/delta_inputs.h"
#include "worker/ops/heads.h"
#include "worker/parallel/tensor_parallel.h"

namespace rankherd {

// A PassContext knows how the tokens of one pass relate to each other and to any cache. `block` is
// the block that is being computed.
class PassContext {
 public:
  virtual ~PassContext() = default;

  // Returns the tokens' angles under the model's RoPE with this index.
  virtual const Rotation& RotationOf(size_t rope) const = 0;
  // Rotates the heads and computes attention. Returns [tokens, heads, dim].
  virtual at::Tensor Attend(const BlockLayout& block, const AttentionSpec& spec,
                            const ProjectedHeads& heads) const = 0;
  // Runs a gated delta net's convolution and recurrence. Returns [tokens, key heads, values].
  virtual at::Tensor Recur(const BlockLayout& block, const DeltaInputs& inputs) const = 0;

  // Returns the experts that the tokens must visit, as [tokens, choices] with -1 for a free choice.
  // The result is undefined if all choices are free.
  virtual at::Tensor ExpertsToReplay(const BlockLayout& /*block*/) const { return {}; }
  // This is shown the experts that the tokens do visit, unless expert parallelism divides those.
  virtual void RecordExperts(const BlockLayout& /*block*/, const at::Tensor& /*experts*/) const {}
};

// A Sublayer has all that one sublayer computes with on one rank.
struct Sublayer {
  // These two apply a matrix of the block, with its bias and its adapter if it has those.
  at::Tensor ColumnParallel(const Operand& normed, Param weight, Param bias,
                            const char* name) const {
    return parallel.ColumnParallelLinear(normed, params[weight], params[bias],
                                         params.AdapterOf(weight), label + name);
  }
  at::Tensor RowParallel(const Operand& x, Param weight, Param bias, const char* name) const {
    return parallel.RowParallelLinear(x, params[weight], params[bias], params.AdapterOf(weight),
                                      label + name);
  }
  NormForm norm() const { return {layout.config.norm_eps, layout.config.norm_offset}; }

  const WeightLayout& layout;
  const DeviceMesh& mesh;
  const TensorParallel& parallel;
  const PassContext& context;
  const BlockLayout& block;
  const BlockParams& params;
  // This starts the names of the sublayer's collectives.
  std::string label;
};

// Each takes the hidden states after TensorParallel::Enter() and any norm, and returns the
// sublayer's output as hidden states. All are differentiable.
at::Tensor Forward(const AttentionSpec& spec, const Sublayer& own, const Operand& normed);
at::Tensor Forward(const GatedDeltaSpec& spec, const Sublayer& own, const Operand& normed);
at::Tensor Forward(const MlpSpec& spec, const Sublayer& own, const Operand& normed);
at::Tensor Forward(const MoeSpec& spec, const Sublayer& own, const Operand& normed);

// Returns whether a CUDA graph can capture the experts of a model whose weights are like `like`.
bool AreExpertsCapturable(const WeightLayout& layout, const at::Tensor& like);

}  // namespace rankherd
