// This file describes a mixture of experts. Its ranks divide the experts, and never split one.
#include "absl/strings/str_cat.h"
#include "models/layers/layer_kinds.h"
#include "models/layout/block_builder.h"

namespace rankherd {
namespace {

// With expert parallelism, each rank has its own tokens, and so needs the whole shared expert.
// Otherwise all ranks have all tokens, and split it as they would split a dense MLP.
void LayOutSharedExpert(const MoeSpec::SharedExpert& shared, BlockBuilder& block) {
  const BlockBuilder::Dimension inner =
      block.partition().ep > 1 ? block.Whole(shared.size)
                               : block.Split(shared.size, DivideUp(shared.size, block.ways()));
  block.Linear(Param::kSharedGateUp,
               {{shared.module + ".gate_proj", inner}, {shared.module + ".up_proj", inner}},
               block.Hidden());
  block.Linear(Param::kSharedDown, {{shared.module + ".down_proj", block.Hidden()}}, inner);
  if (shared.gated)
    block.Linear(Param::kSharedGate, {{shared.module + "_gate", block.Whole(1)}}, block.Hidden());
}

}  // namespace

void LayOut(const MoeSpec& spec, BlockBuilder& block) {
  const int64_t hidden = block.Hidden().whole;
  const auto stacked = [&](Param id, std::string_view name, int64_t rows, int64_t columns) {
    block.Experts(id, name, spec.count,
                  block.Split(spec.count * rows, spec.LocalExperts(block.ways()) * rows),
                  block.Whole(columns));
  };
  block.Weight(Param::kRouter, {{"mlp.gate", block.Whole(spec.count)}}, block.Hidden());
  if (spec.router == MoeSpec::Router::kSigmoid)
    block.Constant(Param::kRouterBias, "mlp.gate.e_score_correction_bias", spec.count);
  stacked(Param::kGateUp, "mlp.experts.gate_up_proj", 2 * spec.size, hidden);
  stacked(Param::kDown, "mlp.experts.down_proj", hidden, spec.size);
  if (spec.shared) LayOutSharedExpert(*spec.shared, block);
}

// The router is assumed to spread tokens evenly over the experts.
SublayerMemory MemoryOf(const MoeSpec& spec, const LayerWork& work) {
  const Mesh& mesh = work.mesh;
  const auto per_token = static_cast<double>(spec.per_token);
  // This is the average number of experts that the rank evaluates for each of its tokens.
  const double visits = per_token / mesh.tp;
  const double width = visits * static_cast<double>(spec.size);
  const double shared = spec.shared ? static_cast<double>(spec.shared->size) / mesh.tp : 0;
  const double each = work.tokens * work.element_bytes;
  // The layer saves the router's input and scores, and each visit's input, activation and output.
  const double router = work.tokens / (mesh.ep > 1 ? mesh.tp : 1) * 4 *
                        (work.hidden + static_cast<double>(spec.count));
  const double kept = router + 2 * each * (visits * work.hidden + width + shared);
  // The visits are summed by token in a buffer that has a row for each choice.
  const double choices = (mesh.ep > 1 ? visits : per_token) * work.hidden;
  const double forward = each * ((1 + 3 * visits) * work.hidden + choices + 3 * width);
  // The backward pass never has that buffer and the activations' gradients at the same time.
  const double backward = each * ((1 + 2 * visits) * work.hidden + std::max(choices, 3 * width));
  return {.kept = kept, .forward = forward, .backward = backward, .prefill = forward};
}

std::string Describe(const MoeSpec& spec) {
  return absl::StrCat("experts from ", spec.chosen_groups, " of ", spec.groups,
                      " groups, scaled by ", spec.scale);
}

}  // namespace rankherd
