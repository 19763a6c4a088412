#include "models/layout/weight_layout.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/math.h"
#include "models/layers/layer_kinds.h"
#include "models/layout/adapter_layout.h"
#include "models/layout/block_builder.h"
#include "models/layout/tower_layout.h"
#include "sharding/pipeline.h"

namespace rankherd {
namespace {

using BlockKind = BlockLayout::Kind;
using Dimension = BlockBuilder::Dimension;

// Deferred collects what the layers need beyond their own blocks, and what must follow the head.
struct Deferred {
  void TakeFrom(const BlockBuilder& block) {
    std::ranges::copy(block.projections(), std::back_inserter(projections));
    std::ranges::copy(block.constants(), std::back_inserter(constants));
  }

  std::vector<BlockBuilder::Projection> projections;
  std::vector<BlockBuilder::ConstantVector> constants;
};

template <class Variant>
void LayOutSublayer(const Variant& spec, BlockBuilder& block, std::pair<Param, std::string> before,
                    std::pair<Param, std::string> after) {
  if (!before.second.empty()) block.Weight(before.first, {{before.second, block.Hidden()}});
  std::visit([&](const auto& kind) { LayOut(kind, block); }, spec);
  if (!after.second.empty()) block.Weight(after.first, {{after.second, block.Hidden()}});
}

void LayOutLayer(WeightLayout& layout, int64_t index, int stage, Deferred& deferred) {
  const LayerSpec& spec = layout.config.layers[index];
  const bool dense = std::holds_alternative<MlpSpec>(spec.mlp);
  const auto begin = [&](BlockKind kind, std::string_view suffix, bool ends_layer) {
    return BlockBuilder(layout,
                        {.kind = kind,
                         .name = absl::StrCat("layer.", index, suffix),
                         .index = index,
                         .stage = stage,
                         .ends_layer = ends_layer},
                        absl::StrCat(layout.config.files.prefix, "layers.", index, "."));
  };
  const auto add_mlp = [&](BlockBuilder& block) {
    LayOutSublayer(spec.mlp, block, {Param::kMlpNorm, spec.norms.before_mlp},
                   {Param::kNormAfterMlp, spec.norms.after_mlp});
  };
  BlockBuilder layer = begin(BlockKind::kLayer, "", dense);
  LayOutSublayer(spec.mixer, layer, {Param::kAttentionNorm, spec.norms.before_mixer},
                 {Param::kNormAfterMixer, spec.norms.after_mixer});
  if (dense) add_mlp(layer);
  layer.Finish();
  deferred.TakeFrom(layer);
  if (dense) return;
  BlockBuilder experts = begin(BlockKind::kExperts, ".experts", true);
  add_mlp(experts);
  experts.Finish();
  deferred.TakeFrom(experts);
}

void LayOutConstant(WeightLayout& layout, const BlockBuilder::ConstantVector& constant) {
  BlockLayout& owner = layout.blocks[constant.block];
  owner.constants = layout.blocks.size();
  BlockBuilder block(layout,
                     {.kind = owner.kind,
                      .name = owner.name + ".constants",
                      .index = owner.index,
                      .stage = owner.stage,
                      .frozen = true,
                      .is_constant = true},
                     /*prefix=*/"");
  block.Stack(constant.id, {{constant.name, block.Whole(constant.size)}}, /*suffix=*/"",
              /*matrix_columns=*/{});
  block.Finish();
}

}  // namespace

std::pair<Param, Param> FactorsOf(Param weight) {
  const auto first = static_cast<int64_t>(Param::kFirstFactor) +
                     2 * (std::ranges::find(kAdaptable, weight) - kAdaptable.begin());
  return {static_cast<Param>(first), static_cast<Param>(first + 1)};
}

Box ShardedTensor::whole() const {
  const int64_t rows = is_experts ? shape[0] * shape[1] : shape[0];
  return {0, rows, 0,
          std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies()) / rows};
}

WeightLayout::WeightLayout(ModelConfig model, Partition spread, int mesh_rank)
    : config(std::move(model)),
      partition(std::move(spread)),
      rank(mesh_rank),
      local_vocabulary(DivideUp(config.vocab_size, partition.tp)) {
  if (config.vision) LayOutTower(*this, *config.vision);

  embedding_block = blocks.size();
  BlockBuilder embedding(*this, {BlockKind::kEmbedding, "embedding"}, config.files.prefix);
  const Dimension hidden = embedding.Whole(config.hidden_size);
  const Dimension vocabulary = embedding.Split(config.vocab_size, local_vocabulary);
  embedding.Weight(Param::kEmbedding, {{"embed_tokens", vocabulary}}, hidden);
  embedding.Finish();

  const std::vector<int> counts =
      LayersOfStages(std::ssize(config.layers), partition.pp, partition.stage_layers);
  Deferred deferred;
  int64_t index = 0;
  for (int stage = 0; stage < partition.pp; ++stage) {
    for (int i = 0; i < counts[stage]; ++i) LayOutLayer(*this, index++, stage, deferred);
  }

  BlockBuilder head(*this, {.kind = BlockKind::kHead, .name = "head", .stage = partition.pp - 1},
                    "");
  head.Weight(Param::kFinalNorm, {{config.files.prefix + "norm", hidden}});
  if (config.head != Head::kLanguage) {
    head.Weight(Param::kScore, {{"score", head.Whole(1)}}, hidden);
    if (config.head == Head::kValue) head.Bias(Param::kScoreBias, {{"score", head.Whole(1)}});
  } else if (!config.tied_embeddings) {
    head.Weight(Param::kUnembedding, {{"lm_head", vocabulary}}, hidden);
  }
  head.Finish();

  for (size_t block = 0; block < blocks.size(); ++block) {
    if (blocks[block].stage == stage()) path.push_back(block);
  }
  head_block_ = blocks.size() - 1;
  for (const auto& constant : deferred.constants) LayOutConstant(*this, constant);
  model_tensors_ = tensors.size();
  LayOutAdapters(*this, deferred.projections);
}

std::vector<Slice> WeightLayout::SlicesOf(int mesh_rank) const {
  std::vector<Slice> slices;
  for (const ShardedTensor& tensor : tensors) {
    const int64_t first = OffsetOf(tensor.slice.buffer, mesh_rank);
    const std::vector<Slice> parts =
        WithinRange(tensor.slice, first, first + HeldElements(tensor.slice.buffer));
    slices.insert(slices.end(), parts.begin(), parts.end());
  }
  return slices;
}

}  // namespace rankherd
