#include "models/layout/adapter_layout.h"

#include "absl/strings/str_cat.h"

namespace rankherd {
namespace {

using Projection = BlockBuilder::Projection;

bool IsOfExperts(const WeightLayout& layout, const Projection& projection) {
  return layout.tensors[projection.first_tensor].is_experts;
}

// Returns the name by which a job selects `module`.
std::string TargetOf(const WeightLayout& layout, const Projection& projection,
                     const BlockBuilder::Module& module) {
  if (!IsOfExperts(layout, projection)) return module.name.substr(module.name.rfind('.') + 1);
  return projection.weight == Param::kDown ? kExpertsDown : kExpertsGateUp;
}

class AdapterBlock {
 public:
  // The tensors get the names under which PEFT saves them.
  AdapterBlock(WeightLayout& layout, const LoraConfig& lora, size_t base)
      : layout_(layout),
        lora_(lora),
        base_(base),
        builder_(layout,
                 {.kind = layout.blocks[base].kind,
                  .name = layout.blocks[base].name + ".lora",
                  .index = layout.blocks[base].index,
                  .stage = layout.blocks[base].stage,
                  .is_adapter = true},
                 absl::StrCat("base_model.model.model.",
                              layout.config.files.is_multimodal ? "language_model." : "", "layers.",
                              layout.blocks[base].index, ".")) {}

  void Add(const Projection& projection) {
    if (IsOfExperts(layout_, projection)) {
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

  // The modules of a projection each have their own adapter, and their factors are stacked. The
  // parts of one module share its A, and each has its own rows of B.
  void AddToDense(const Projection& projection) {
    BlockLayout::Adapted adapted = {.weight = projection.weight, .scale = lora_.scale()};
    std::vector<BlockBuilder::Module> of_a;
    std::vector<BlockBuilder::Module> of_b;
    // Each adapted tensor, and the index of its module in `of_a`.
    std::vector<std::pair<int, int>> tensors;
    int tensor = projection.first_tensor;
    int64_t row = 0;
    for (const BlockBuilder::Module& module : projection.modules) {
      const bool is_target = lora_.targets.contains(TargetOf(layout_, projection, module));
      const int64_t first_row = row;
      for (const BlockBuilder::Dimension& part : module.parts) {
        if (is_target) tensors.emplace_back(tensor, of_a.size());
        ++tensor;
        row += part.size;
      }
      if (!is_target) continue;
      of_a.emplace_back(module.name, builder_.Whole(lora_.rank));
      of_b.push_back(module);
      adapted.outputs.emplace_back(first_row, row - first_row);
    }
    if (tensors.empty()) return;
    int next_b = NextTensor() + static_cast<int>(of_a.size());
    for (const auto& [index, module] : tensors)
      layout_.tensors[index].factors = {NextTensor() + module, next_b++};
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
    const int64_t experts = layout_.tensors[projection.first_tensor].shape[0];
    const BlockBuilder::Dimension& rows = projection.modules.front().parts.front();
    layout_.tensors[projection.first_tensor].factors = {NextTensor(), NextTensor() + 1};
    const auto [a, b] = FactorsOf(projection.weight);
    builder_.Stack(a,
                   {{stem, builder_.Split(experts * lora_.rank,
                                          DivideUp(experts, builder_.ways()) * lora_.rank)}},
                   ".lora_A.weight", projection.columns);
    builder_.Experts(b, stem + ".lora_B.weight", experts, rows, builder_.Whole(lora_.rank));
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
  for (const Projection& projection : projections) {
    for (const BlockBuilder::Module& module : projection.modules)
      layout.lora_targets.insert(TargetOf(layout, projection, module));
  }
  if (!layout.config.lora) return;
  for (auto next = projections.begin(); next != projections.end();) {
    const size_t base = next->block;
    AdapterBlock block(layout, *layout.config.lora, base);
    for (; next != projections.end() && next->block == base; ++next) block.Add(*next);
    block.Finish();
  }
}

}  // namespace rankherd
