#include "models/layout/tower_layout.h"

#include "absl/strings/str_cat.h"
#include "models/layout/block_builder.h"

namespace rankherd {
namespace {

class TowerBuilder {
 public:
  using Kind = BlockLayout::Kind;

  TowerBuilder(WeightLayout& layout, const VisionConfig& vision)
      : layout_(layout), vision_(vision) {}

  void Patches() const {
    BlockBuilder block = Begin(Kind::kPatches, "patches", 0, "");
    const auto hidden = block.Whole(vision_.hidden_size);
    block.Weight(Param::kPatches, {{"patch_embed.proj", hidden}},
                 block.Whole(vision_.patch_values()));
    block.Reshape({vision_.hidden_size, 3, vision_.frames, vision_.patch, vision_.patch});
    if (!vision_.gated) block.Bias(Param::kPatchesBias, {{"patch_embed.proj", hidden}});
    if (const int64_t side = vision_.table_side; side > 0)
      block.Weight(Param::kPositionTable, {{"pos_embed", block.Whole(side * side)}}, hidden);
    block.Finish();
  }

  void Layer(int64_t index) const {
    BlockBuilder block = Begin(Kind::kVisionLayer, absl::StrCat("layer.", index), index,
                               absl::StrCat("blocks.", index, "."));
    const auto hidden = block.Whole(vision_.hidden_size);
    const auto inner = block.Whole(vision_.intermediate_size);
    Norm(block, Param::kAttentionNorm, Param::kAttentionNormBias, {"norm1", hidden});
    block.Linear(Param::kQkv, Param::kQkvBias, true,
                 {{"attn.qkv", block.Whole(3 * vision_.hidden_size)}}, hidden);
    block.Linear(Param::kAttentionOutput, Param::kAttentionOutputBias, true,
                 {{"attn.proj", hidden}}, hidden);
    Norm(block, Param::kMlpNorm, Param::kMlpNormBias, {"norm2", hidden});
    std::vector<BlockBuilder::Module> up = {{"mlp.linear_fc1", inner}};
    if (vision_.gated) up = {{"mlp.gate_proj", inner}, {"mlp.up_proj", inner}};
    block.Linear(Param::kGateUp, Param::kGateUpBias, true, up, hidden);
    block.Linear(Param::kDown, Param::kDownBias, true,
                 {{vision_.gated ? "mlp.down_proj" : "mlp.linear_fc2", hidden}}, inner);
    block.Finish();
  }

  void Merger(int64_t level) const {
    BlockBuilder block =
        Begin(Kind::kMerger, absl::StrCat("merger.", level), level,
              level == 0 ? "merger." : absl::StrCat("deepstack_merger_list.", level - 1, "."));
    const auto merged = block.Whole(vision_.hidden_size * vision_.merge * vision_.merge);
    const auto& [norm, up, down] = vision_.merger_modules;
    // The final merger (level 0) normalizes each patch. A DeepStack merger normalizes the
    // concatenated patches of a token.
    Norm(block, Param::kMlpNorm, Param::kMlpNormBias,
         {norm, level == 0 ? block.Whole(vision_.hidden_size) : merged});
    block.Linear(Param::kGateUp, Param::kGateUpBias, true, {{up, merged}}, merged);
    block.Linear(Param::kDown, Param::kDownBias, true,
                 {{down, block.Whole(layout_.config.hidden_size)}}, merged);
    block.Finish();
  }

 private:
  BlockBuilder Begin(Kind kind, const std::string& name, int64_t index,
                     const std::string& module) const {
    return {layout_,
            {.kind = kind, .name = "vision." + name, .index = index, .frozen = vision_.frozen},
            vision_.prefix + module};
  }

  void Norm(BlockBuilder& block, Param weight, Param bias,
            const BlockBuilder::Module& module) const {
    block.Weight(weight, {module});
    if (!vision_.gated) block.Bias(bias, {module});
  }

  WeightLayout& layout_;
  const VisionConfig& vision_;
};

}  // namespace

void LayOutTower(WeightLayout& layout, const VisionConfig& vision) {
  const TowerBuilder tower(layout, vision);
  tower.Patches();
  int64_t level = 1;
  for (int64_t index = 0; index < vision.layers; ++index) {
    tower.Layer(index);
    if (level < vision.levels() && vision.deepstack_layers[level - 1] == index)
      tower.Merger(level++);
  }
  tower.Merger(0);
}

}  // namespace rankherd
