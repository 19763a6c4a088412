// This file describes the gated MLP. Tensor parallelism splits it by its intermediate columns.
#include "models/layers/layer_kinds.h"
#include "models/layout/block_builder.h"

namespace rankherd {

void LayOut(const MlpSpec& spec, BlockBuilder& block) {
  const BlockBuilder::Dimension inner = block.Split(spec.size, spec.LocalSize(block.ways()));
  std::vector<BlockBuilder::Module> gate_up = {{"mlp.gate_proj", inner}, {"mlp.up_proj", inner}};
  if (spec.fused) gate_up = {{"mlp.gate_up_proj", {inner, inner}}};
  block.Linear(Param::kGateUp, Param::kGateUpBias, spec.bias, gate_up, block.Hidden());
  block.Linear(Param::kDown, Param::kDownBias, spec.bias, {{"mlp.down_proj", block.Hidden()}},
               inner);
}

// The MLP saves only the input of its activation function.
SublayerMemory MemoryOf(const MlpSpec& spec, const LayerWork& work) {
  const auto width = static_cast<double>(spec.LocalSize(work.mesh.tp));
  const double each = work.tokens * work.element_bytes;
  const double working = each * (work.hidden + 3 * width);
  return {2 * each * width, working, working, working};
}

std::string Describe(const MlpSpec& spec) {
  return spec.activation == MlpSpec::Activation::kSilu ? "SwiGLU" : "GeGLU";
}

}  // namespace rankherd
