#include "models/layout/weight_layout.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/math.h"
#include "models/layout/adapter_layout.h"
#include "models/layout/block_builder.h"
#include "models/layout/tower_layout.h"
#include "sharding/pipeline.h"

namespace rankherd {
namespace {

using BlockKind = BlockLayout::Kind;
using Dimension = BlockBuilder::Dimension;

void LayOutAttention(const WeightLayout& layout, BlockBuilder& layer) {
  const ModelConfig& config = layout.config;
  const LocalSizes& local = layout.local;
  const Dimension hidden = layer.Whole(config.hidden_size);
  const Dimension queries =
      layer.Split(config.heads * config.head_dim, local.heads * config.head_dim);
  const Dimension keys =
      layer.Split(config.kv_heads * config.head_dim, local.kv_heads * config.head_dim,
                  static_cast<int>(local.kv_heads * layout.partition.tp / config.kv_heads));

  layer.Weight(Param::kAttentionNorm, {{"input_layernorm", hidden}});
  layer.Linear(
      Param::kQkv, Param::kQkvBias, config.qkv_bias,
      {{"self_attn.q_proj", queries}, {"self_attn.k_proj", keys}, {"self_attn.v_proj", keys}},
      hidden);
  if (config.qk_norm) {
    layer.Weight(Param::kQueryNorm, {{"self_attn.q_norm", layer.Whole(config.head_dim)}});
    layer.Weight(Param::kKeyNorm, {{"self_attn.k_norm", layer.Whole(config.head_dim)}});
  }
  layer.Linear(Param::kAttentionOutput, Param::kAttentionOutputBias, config.attention_output_bias,
               {{"self_attn.o_proj", hidden}}, queries);
}

void LayOutMlp(const WeightLayout& layout, BlockBuilder& layer) {
  const ModelConfig& config = layout.config;
  const Dimension hidden = layer.Whole(config.hidden_size);
  const Dimension inner = layer.Split(config.intermediate_size, layout.local.intermediate);
  layer.Weight(Param::kMlpNorm, {{"post_attention_layernorm", hidden}});
  layer.Linear(Param::kGateUp, Param::kGateUpBias, config.mlp_bias,
               {{"mlp.gate_proj", inner}, {"mlp.up_proj", inner}}, hidden);
  layer.Linear(Param::kDown, Param::kDownBias, config.mlp_bias, {{"mlp.down_proj", hidden}}, inner);
}

// Lays out a MoE layer's norm, router and experts. A single expert is never split across ranks.
void LayOutExperts(const WeightLayout& layout, BlockBuilder& block) {
  const int64_t hidden = layout.config.hidden_size;
  const int64_t count = layout.config.experts.count;
  const int64_t inner = layout.config.experts.intermediate_size;
  const auto stacked = [&](Param id, std::string_view name, int64_t rows, int64_t columns) {
    block.Flattened(id, name, {count, rows, columns},
                    block.Split(count * rows, layout.local.experts * rows), block.Whole(columns));
  };
  block.Weight(Param::kMlpNorm, {{"post_attention_layernorm", block.Whole(hidden)}});
  block.Weight(Param::kRouter, {{"mlp.gate", block.Whole(count)}}, block.Whole(hidden));
  stacked(Param::kGateUp, "mlp.experts.gate_up_proj", 2 * inner, hidden);
  stacked(Param::kDown, "mlp.experts.down_proj", hidden, inner);
}

void LayOutLayer(WeightLayout& layout, int64_t index, int stage,
                 std::vector<BlockBuilder::Projection>& projections) {
  const bool dense = !std::ranges::binary_search(layout.config.experts.layers, index);
  const auto begin = [&](BlockKind kind, std::string_view suffix, bool ends_layer) {
    return BlockBuilder(layout,
                        {.kind = kind,
                         .name = absl::StrCat("layer.", index, suffix),
                         .index = index,
                         .stage = stage,
                         .ends_layer = ends_layer},
                        absl::StrCat(layout.config.prefix, "layers.", index, "."));
  };
  BlockBuilder layer = begin(BlockKind::kLayer, "", dense);
  LayOutAttention(layout, layer);
  if (dense) LayOutMlp(layout, layer);
  layer.Finish();
  std::ranges::copy(layer.projections(), std::back_inserter(projections));
  if (dense) return;
  BlockBuilder experts = begin(BlockKind::kExperts, ".experts", true);
  LayOutExperts(layout, experts);
  experts.Finish();
  std::ranges::copy(experts.projections(), std::back_inserter(projections));
}

}  // namespace

std::pair<Param, Param> FactorsOf(Param weight) {
  if (weight == Param::kQkv) return {Param::kQkvA, Param::kQkvB};
  if (weight == Param::kGateUp) return {Param::kGateUpA, Param::kGateUpB};
  if (weight == Param::kDown) return {Param::kDownA, Param::kDownB};
  return {Param::kAttentionOutputA, Param::kAttentionOutputB};
}

LocalSizes::LocalSizes(const ModelConfig& config, const Partition& partition)
    : heads(config.heads / partition.tp),
      kv_heads(DivideUp(config.kv_heads, partition.tp)),
      intermediate(DivideUp(config.intermediate_size, partition.tp)),
      vocabulary(DivideUp(config.vocab_size, partition.tp)),
      experts(DivideUp(config.experts.count, partition.expert_ways())) {}

Box ShardedTensor::whole() const {
  const int64_t rows = is_experts() ? shape[0] * shape[1] : shape[0];
  return {0, rows, 0,
          std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies()) / rows};
}

WeightLayout::WeightLayout(ModelConfig model, Partition spread, int mesh_rank)
    : config(std::move(model)),
      partition(std::move(spread)),
      rank(mesh_rank),
      local(config, partition) {
  if (config.vision) LayOutTower(*this, *config.vision);

  embedding_block = blocks.size();
  BlockBuilder embedding(*this, {BlockKind::kEmbedding, "embedding"}, config.prefix);
  const Dimension hidden = embedding.Whole(config.hidden_size);
  const Dimension vocabulary = embedding.Split(config.vocab_size, local.vocabulary);
  embedding.Weight(Param::kEmbedding, {{"embed_tokens", vocabulary}}, hidden);
  embedding.Finish();

  const std::vector<int> counts =
      LayersOfStages(config.layers, partition.pp, partition.stage_layers);
  std::vector<BlockBuilder::Projection> projections;
  int64_t index = 0;
  for (int stage = 0; stage < partition.pp; ++stage) {
    for (int i = 0; i < counts[stage]; ++i) LayOutLayer(*this, index++, stage, projections);
  }

  BlockBuilder head(*this, {.kind = BlockKind::kHead, .name = "head", .stage = partition.pp - 1},
                    "");
  head.Weight(Param::kFinalNorm, {{config.prefix + "norm", hidden}});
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
  model_tensors_ = tensors.size();
  LayOutAdapters(*this, projections);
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
