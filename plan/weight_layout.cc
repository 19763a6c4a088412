#include "plan/weight_layout.h"

#include <functional>
#include <numeric>
#include <optional>
#include <string_view>

#include "absl/strings/str_cat.h"

namespace rankherd {
namespace {

// Matrix kernels are fastest on operands that start at a cache line or better.
constexpr int64_t kParameterAlignment = 64;

int64_t RoundUp(int64_t value, int64_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

class BlockBuilder {
 public:
  struct Module {
    std::string_view name;
    int64_t rows;
  };

  BlockBuilder(std::string name, std::string prefix)
      : block_{.name = std::move(name)}, prefix_(std::move(prefix)) {}

  // The modules' weights, stacked by rows. Without `columns`, they are vectors.
  void Weight(Param id, const std::vector<Module>& modules, std::optional<int64_t> columns = {}) {
    Stack(id, modules, ".weight", columns);
  }

  void Linear(Param weight, Param bias, bool has_bias, const std::vector<Module>& modules,
              int64_t columns) {
    Weight(weight, modules, columns);
    if (has_bias) Stack(bias, modules, ".bias", std::nullopt);
  }

  BlockLayout Finish() {
    block_.elements = RoundUp(block_.elements, kBlockAlignment);
    return std::move(block_);
  }

 private:
  void Stack(Param id, const std::vector<Module>& modules, std::string_view suffix,
             std::optional<int64_t> columns) {
    const auto extent_of = [&](int64_t offset, int64_t rows) {
      return Extent{offset, columns ? std::vector{rows, *columns} : std::vector{rows}};
    };
    const int64_t start = RoundUp(block_.elements, kParameterAlignment);
    int64_t rows = 0;
    block_.elements = start;
    for (const Module& module : modules) {
      block_.stored.push_back(
          {absl::StrCat(prefix_, module.name, suffix), extent_of(block_.elements, module.rows)});
      block_.elements += block_.stored.back().extent.elements();
      rows += module.rows;
    }
    block_.parameters.push_back({id, extent_of(start, rows)});
  }

  BlockLayout block_;
  std::string prefix_;
};

BlockLayout LayOutLayer(const ModelConfig& config, int64_t index) {
  const int64_t hidden = config.hidden_size;
  const int64_t queries = config.heads * config.head_dim;
  const int64_t keys = config.kv_heads * config.head_dim;
  const int64_t inner = config.intermediate_size;
  BlockBuilder layer(absl::StrCat("layer.", index), absl::StrCat("model.layers.", index, "."));
  layer.Weight(Param::kAttentionNorm, {{"input_layernorm", hidden}});
  layer.Linear(
      Param::kQkv, Param::kQkvBias, config.qkv_bias,
      {{"self_attn.q_proj", queries}, {"self_attn.k_proj", keys}, {"self_attn.v_proj", keys}},
      hidden);
  if (config.qk_norm) {
    layer.Weight(Param::kQueryNorm, {{"self_attn.q_norm", config.head_dim}});
    layer.Weight(Param::kKeyNorm, {{"self_attn.k_norm", config.head_dim}});
  }
  layer.Linear(Param::kAttentionOutput, Param::kAttentionOutputBias, config.attention_output_bias,
               {{"self_attn.o_proj", hidden}}, queries);
  layer.Weight(Param::kMlpNorm, {{"post_attention_layernorm", hidden}});
  layer.Linear(Param::kGateUp, Param::kGateUpBias, config.mlp_bias,
               {{"mlp.gate_proj", inner}, {"mlp.up_proj", inner}}, hidden);
  layer.Linear(Param::kDown, Param::kDownBias, config.mlp_bias, {{"mlp.down_proj", hidden}}, inner);
  return layer.Finish();
}

}  // namespace

int64_t Extent::elements() const {
  return std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

std::vector<BlockLayout> LayOutWeights(const ModelConfig& config) {
  BlockBuilder embedding("embedding", "model.");
  embedding.Weight(Param::kEmbedding, {{"embed_tokens", config.vocab_size}}, config.hidden_size);
  std::vector<BlockLayout> blocks = {embedding.Finish()};

  for (int64_t index = 0; index < config.layers; ++index)
    blocks.push_back(LayOutLayer(config, index));

  BlockBuilder head("head", "");
  head.Weight(Param::kFinalNorm, {{"model.norm", config.hidden_size}});
  if (!config.tied_embeddings) {
    head.Weight(Param::kUnembedding, {{"lm_head", config.vocab_size}}, config.hidden_size);
  }
  blocks.push_back(head.Finish());
  return blocks;
}

}  // namespace rankherd
