#include "plan/weight_layout.h"

#include <algorithm>
#include <optional>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"

namespace rankherd {
namespace {

// One axis of a tensor, and one tensor-parallel rank's stretch of it.
struct Dimension {
  int64_t whole = 1;
  int64_t first = 0;
  // With any padding, which lies past `whole`.
  int64_t size = 1;
  // So many ranks have this stretch.
  int copies = 1;
};

class BlockBuilder {
 public:
  struct Module {
    std::string_view name;
    Dimension rows;
  };

  BlockBuilder(WeightLayout& layout, std::string name, std::string prefix)
      : layout_(layout), block_{.name = std::move(name)}, prefix_(std::move(prefix)) {}

  Dimension Whole(int64_t size) const { return {size, 0, size, layout_.partition.tp}; }
  Dimension Split(int64_t whole, int64_t each, int copies = 1) const {
    return {whole, layout_.rank % layout_.partition.tp / copies * each, each, copies};
  }

  // The modules' weights, stacked by rows. Without `columns`, they are vectors.
  void Weight(Param id, const std::vector<Module>& modules, std::optional<Dimension> columns = {}) {
    Stack(id, modules, ".weight", columns);
  }

  void Linear(Param weight, Param bias, bool has_bias, const std::vector<Module>& modules,
              Dimension columns) {
    Weight(weight, modules, columns);
    if (has_bias) Stack(bias, modules, ".bias", std::nullopt);
  }

  void Finish() {
    block_.elements = RoundUp(block_.elements, kAlignment * layout_.partition.replicas);
    layout_.blocks.push_back(std::move(block_));
  }

 private:
  void Stack(Param id, const std::vector<Module>& modules, std::string_view suffix,
             std::optional<Dimension> matrix_columns) {
    const Dimension columns = matrix_columns.value_or(Whole(1));
    const auto shape = [&](int64_t height, int64_t width) {
      return matrix_columns ? std::vector{height, width} : std::vector{height};
    };
    const int64_t start = RoundUp(block_.elements, kAlignment);
    block_.elements = start;
    for (const auto& [name, rows] : modules) {
      const Slice slice = {.tensor = static_cast<int>(layout_.tensors.size()),
                           .box = Intersection({rows.first, rows.size, columns.first, columns.size},
                                               {0, rows.whole, 0, columns.whole}),
                           .buffer = static_cast<int>(layout_.blocks.size()),
                           .offset = block_.elements,
                           .stride = columns.size};
      layout_.tensors.push_back({.name = absl::StrCat(prefix_, name, suffix),
                                 .shape = shape(rows.whole, columns.whole),
                                 .slice = slice,
                                 .copies = std::min(rows.copies, columns.copies)});
      block_.elements += rows.size * columns.size;
    }
    block_.parameters.push_back(
        {id, start, shape((block_.elements - start) / columns.size, columns.size)});
  }

  WeightLayout& layout_;
  BlockLayout block_;
  std::string prefix_;
};

void LayOutLayer(WeightLayout& layout, int64_t index) {
  const ModelConfig& config = layout.config;
  const LocalSizes& local = layout.local;
  BlockBuilder layer(layout, absl::StrCat("layer.", index),
                     absl::StrCat("model.layers.", index, "."));
  const Dimension hidden = layer.Whole(config.hidden_size);
  const Dimension queries =
      layer.Split(config.heads * config.head_dim, local.heads * config.head_dim);
  const Dimension keys =
      layer.Split(config.kv_heads * config.head_dim, local.kv_heads * config.head_dim,
                  static_cast<int>(local.kv_heads * layout.partition.tp / config.kv_heads));
  const Dimension inner = layer.Split(config.intermediate_size, local.intermediate);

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
  layer.Weight(Param::kMlpNorm, {{"post_attention_layernorm", hidden}});
  layer.Linear(Param::kGateUp, Param::kGateUpBias, config.mlp_bias,
               {{"mlp.gate_proj", inner}, {"mlp.up_proj", inner}}, hidden);
  layer.Linear(Param::kDown, Param::kDownBias, config.mlp_bias, {{"mlp.down_proj", hidden}}, inner);
  layer.Finish();
}

}  // namespace

LocalSizes::LocalSizes(const ModelConfig& config, int tp)
    : heads(config.heads / tp),
      kv_heads(DivideUp(config.kv_heads, tp)),
      intermediate(DivideUp(config.intermediate_size, tp)),
      vocabulary(DivideUp(config.vocab_size, tp)) {}

WeightLayout::WeightLayout(ModelConfig model, Partition spread, int mesh_rank)
    : config(std::move(model)), partition(spread), rank(mesh_rank), local(config, partition.tp) {
  BlockBuilder embedding(*this, "embedding", "model.");
  const Dimension hidden = embedding.Whole(config.hidden_size);
  const Dimension vocabulary = embedding.Split(config.vocab_size, local.vocabulary);
  embedding.Weight(Param::kEmbedding, {{"embed_tokens", vocabulary}}, hidden);
  embedding.Finish();

  for (int64_t index = 0; index < config.layers; ++index) LayOutLayer(*this, index);

  BlockBuilder head(*this, "head", "");
  head.Weight(Param::kFinalNorm, {{"model.norm", hidden}});
  if (!config.tied_embeddings) head.Weight(Param::kUnembedding, {{"lm_head", vocabulary}}, hidden);
  head.Finish();
}

std::vector<Slice> WeightLayout::SlicesOfReplica(int replica) const {
  std::vector<Slice> slices;
  for (const ShardedTensor& tensor : tensors) {
    const int64_t held = HeldElements(tensor.slice.buffer);
    const int64_t first = partition.divided ? held * replica : 0;
    const std::vector<Slice> parts = WithinRange(tensor.slice, first, first + held);
    slices.insert(slices.end(), parts.begin(), parts.end());
  }
  return slices;
}

}  // namespace rankherd
