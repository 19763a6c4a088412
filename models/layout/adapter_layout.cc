#include "models/layout/adapter_layout.h"

#include "absl/strings/str_cat.h"

namespace rankherd {
namespace {

using Projection = BlockBuilder::Projection;

class AdapterBlock {
 public:
  // The tensors get the names under which PEFT saves them.
  AdapterBlock(WeightLayout& layout, const LoraConfig& lora, size_t base)
      : layout_(layout),
        lora_(lora),
        base_(base),
        builder_(
            layout,
            {.kind = layout.blocks[base].kind,
             .name = layout.blocks[base].name + ".lora",
             .index = layout.blocks[base].index,
             .stage = layout.blocks[base].stage,
             .is_adapter = true},
            absl::StrCat("base_model.model.model.", layout.config.vision ? "language_model." : "",
                         "layers.", layout.blocks[base].index, ".")) {}

  void Add(const Projection& projection) {
    if (layout_.blocks[base_].kind == BlockLayout::Kind::kExperts) {
      AddToExperts(projection);
    } else {
      AddToDense(projection);
    }
  }

  void Finish() {
    if (adapted_.empty()) return;
    layout_.blocks[base_].adapters = layout_.blocks.size();
    builder_.Finish();
    layout_.blocks.back().adapted = std::move(adapted_);
  }

 private:
  int NextTensor() const { return static_cast<int>(layout_.tensors.size()); }

  // The modules of a fused projection each have their own adapter, and their factors are stacked.
  void AddToDense(const Projection& projection) {
    BlockLayout::Adapted adapted = {.weight = projection.weight, .scale = lora_.scale()};
    std::vector<BlockBuilder::Module> of_a;
    std::vector<BlockBuilder::Module> of_b;
    std::vector<int> tensors;
    int64_t first_row = 0;
    for (int i = 0; i < std::ssize(projection.modules); ++i) {
      const auto& [name, rows] = projection.modules[i];
      if (lora_.targets.contains(std::string(name.substr(name.rfind('.') + 1)))) {
        of_a.push_back({name, builder_.Whole(lora_.rank)});
        of_b.push_back({name, rows});
        tensors.push_back(projection.first_tensor + i);
        adapted.outputs.emplace_back(first_row, rows.size);
      }
      first_row += rows.size;
    }
    if (tensors.empty()) return;
    const int count = static_cast<int>(tensors.size());
    for (int i = 0; i < count; ++i)
      layout_.tensors[tensors[i]].factors = {NextTensor() + i, NextTensor() + count + i};
    const auto [a, b] = FactorsOf(projection.weight);
    builder_.Stack(a, of_a, ".lora_A.weight", projection.columns);
    builder_.Stack(b, of_b, ".lora_B.weight", builder_.Whole(lora_.rank));
    adapted_.push_back(std::move(adapted));
  }

  // Each expert has its own adapter, and the factors of all experts are stacked as their weights
  // are.
  void AddToExperts(const Projection& projection) {
    const bool is_down = projection.weight == Param::kDown;
    if (!lora_.targets.contains(is_down ? kExpertsDown : kExpertsGateUp)) return;
    // If both matrices have adapters, PEFT wraps the experts twice, and gate_up_proj is the inner.
    const std::string stem =
        !is_down && lora_.targets.contains(kExpertsDown) ? "mlp.experts.base_layer" : "mlp.experts";
    const int64_t experts = layout_.config.experts.count;
    const BlockBuilder::Dimension& rows = projection.modules.front().rows;
    layout_.tensors[projection.first_tensor].factors = {NextTensor(), NextTensor() + 1};
    const auto [a, b] = FactorsOf(projection.weight);
    builder_.Stack(
        a, {{stem, builder_.Split(experts * lora_.rank, layout_.local.experts * lora_.rank)}},
        ".lora_A.weight", projection.columns);
    builder_.Flattened(b, stem + ".lora_B.weight", {experts, rows.whole / experts, lora_.rank},
                       rows, builder_.Whole(lora_.rank));
    adapted_.push_back({.weight = projection.weight, .scale = lora_.scale()});
  }

  WeightLayout& layout_;
  const LoraConfig& lora_;
  const size_t base_;
  BlockBuilder builder_;
  std::vector<BlockLayout::Adapted> adapted_;
};

}  // namespace

void LayOutAdapters(WeightLayout& layout, const std::vector<Projection>& projections) {
  if (!layout.config.lora) return;
  for (auto next = projections.begin(); next != projections.end();) {
    const size_t base = next->block;
    AdapterBlock block(layout, *layout.config.lora, base);
    for (; next != projections.end() && next->block == base; ++next) block.Add(*next);
    block.Finish();
  }
}

}  // namespace rankherd
