// This file reads the config keys that all decoder families share.
#include <algorithm>
#include <array>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "models/families/families.h"

namespace rankherd {
namespace {

// Returns whether the name of an unknown key suggests that it changes the computation. Only such
// keys are rejected, because configs also carry notes from the tools that wrote them.
bool SoundsLikeFeature(std::string_view key) {
  static constexpr std::array kFragments = {
      "act_",  "alibi",    "attention", "attn",   "auto_map", "bias",       "clip",   "compress",
      "drop",  "expert",   "layer",     "logit",  "moe",      "multiplier", "norm",   "parallel",
      "quant", "residual", "rope",      "rotary", "scal",     "softcap",    "vision", "window"};
  if (key.starts_with('_') || key.ends_with("_token_id") || key.ends_with("attn_implementation"))
    return false;
  return std::ranges::any_of(kFragments,
                             [&](const char* part) { return absl::StrContains(key, part); });
}

// Reads pad_token_id. A negative id counts from the end of the vocabulary, as the -1 of early Llama
// configs does.
std::optional<int64_t> ReadPaddingToken(ConfigReader& reader, int64_t vocabulary,
                                        std::optional<int64_t> fallback) {
  nlohmann::json token = reader.Raw("pad_token_id");
  if (token.is_null() && fallback && !reader.IsExplicitNull("pad_token_id")) token = *fallback;
  if (!token.is_number_integer() || token < -vocabulary || token >= vocabulary) return std::nullopt;
  return (token.get<int64_t>() + vocabulary) % vocabulary;
}

AttentionSpec ReadAttention(ConfigReader& reader, const Family& family, int64_t hidden_size) {
  AttentionSpec spec = family.attention;
  spec.heads = reader.Size("num_attention_heads", family.heads);
  const bool has_one_each = !family.kv_heads || reader.IsExplicitNull("num_key_value_heads");
  spec.kv_heads = reader.Size("num_key_value_heads", has_one_each ? spec.heads : family.kv_heads);
  spec.head_dim = reader.Size("head_dim", family.head_dim.value_or(hidden_size / spec.heads));
  if (spec.heads % spec.kv_heads != 0)
    reader.Fail("num_key_value_heads", "must divide num_attention_heads");
  if (spec.head_dim % 2 != 0 || spec.head_dim < 2 || spec.head_dim > 4096) {
    reader.Fail("head_dim", "must be even, from 2 to 4096");
    spec.head_dim = 2;
  }
  reader.Only("attention_dropout", 0);
  reader.Only("is_causal", true);
  for (const nlohmann::json& type : reader.Raw("layer_types")) {
    const std::string& other = family.other_layer_type;
    if (type == "full_attention" || (!other.empty() && type == other)) continue;
    reader.Refuse("layer_types", other.empty() ? "only full_attention is"
                                               : "full_attention and " + other + " are");
  }
  return spec;
}

}  // namespace

ModelConfig ReadDecoder(ConfigReader& reader, const Family& family) {
  constexpr int64_t kMaxLayers = 4096;
  ModelConfig config;
  config.vocab_size = reader.Size("vocab_size", family.vocab_size);
  config.hidden_size = reader.Size("hidden_size");
  MlpSpec mlp = family.mlp;
  mlp.size = reader.Size("intermediate_size", family.intermediate_size);
  if (mlp.activation == MlpSpec::Activation::kSilu) reader.Only("hidden_act", "silu");
  const int64_t layers = reader.Size("num_hidden_layers");
  if (layers > kMaxLayers) reader.Refuse("num_hidden_layers", "up to 4096 are");
  const AttentionSpec attention = ReadAttention(reader, family, config.hidden_size);
  config.layers.assign(std::min(layers, kMaxLayers), {family.norms, attention, mlp});
  config.sizes = absl::StrFormat("%d layers of width %d, MLP %d, heads %d/%d of %d, vocabulary %d",
                                 layers, config.hidden_size, mlp.size, attention.heads,
                                 attention.kv_heads, attention.head_dim, config.vocab_size);

  config.max_positions = reader.Size("max_position_embeddings", family.max_positions);
  config.norm_eps = reader.Positive("rms_norm_eps", family.norm_eps);
  config.tied_embeddings = reader.Flag("tie_word_embeddings", family.tied_embeddings);
  config.padding_token = ReadPaddingToken(reader, config.vocab_size, family.padding_token);
  if (family.has_window_rope) {
    config.ropes = ReadRopesByLayerType(reader, attention.head_dim, config.max_positions,
                                        family.rope, family.window_theta);
  } else {
    config.ropes = {ReadRope(reader, attention.head_dim, config.max_positions, family.rope)};
  }
  return config;
}

std::vector<int64_t> ReadOtherLayers(ConfigReader& reader, const ModelConfig& config,
                                     absl::FunctionRef<bool(int64_t)> is_usually_other) {
  const nlohmann::json& types = reader.Raw("layer_types");
  if (!types.is_null() && (!types.is_array() || types.size() != config.layers.size())) {
    reader.Fail("layer_types", "must have one entry for each of num_hidden_layers");
    return {};
  }
  std::vector<int64_t> others;
  for (int64_t index = 0; index < std::ssize(config.layers); ++index) {
    if (types.is_null() ? is_usually_other(index) : types[index] != "full_attention")
      others.push_back(index);
  }
  return others;
}

std::optional<int64_t> ReadWindow(ConfigReader& reader, std::optional<int64_t> fallback) {
  if (reader.IsExplicitNull("sliding_window")) return std::nullopt;
  return reader.Raw("sliding_window").is_null() ? fallback : reader.Size("sliding_window");
}

void AddWindows(ConfigReader& reader, const std::vector<int64_t>& layers,
                std::optional<int64_t> fallback, ModelConfig& config) {
  const std::optional<int64_t> window = ReadWindow(reader, fallback);
  if (!window && !layers.empty())
    reader.Fail("sliding_window", "must be set, because some layers have sliding_attention");
  for (const int64_t index : layers) {
    config.layers[index].attention().window = window;
    config.layers[index].attention().rope = config.ropes.size() - 1;
  }
}

MoeSpec ReadExperts(ConfigReader& reader, const std::string& count_key) {
  // transformers 5 may save the count as num_local_experts, whatever the family's own name is.
  reader.Ignore({count_key.c_str()});
  const std::string key =
      reader.Raw("num_local_experts").is_null() ? count_key : "num_local_experts";
  MoeSpec experts = {.count = reader.Size(key),
                     .per_token = reader.Size("num_experts_per_tok"),
                     .size = reader.Size("moe_intermediate_size")};
  if (experts.count > 4096) reader.Refuse(key, "up to 4096 are");
  if (experts.per_token > experts.count)
    reader.Fail("num_experts_per_tok", "must be at most " + key);
  // These keys configure the load-balancing loss, which does not change the model's output.
  reader.Ignore({"router_aux_loss_coef", "output_router_logits"});
  return experts;
}

ModelConfig ReadTextConfig(ConfigReader& reader,
                           absl::FunctionRef<ModelConfig(ConfigReader&)> read_decoder) {
  // Early configs have the decoder's keys at the top level. Later ones have them in text_config,
  // which wins, and may repeat them at the top level.
  ConfigReader section = reader.Section("text_config");
  const bool is_flat = reader.Raw("text_config").is_null();
  reader.Ignore({"vision_config"});
  ModelConfig config = read_decoder(is_flat ? reader : section);
  config.tied_embeddings = reader.Flag("tie_word_embeddings", config.tied_embeddings);
  config.files.is_multimodal = true;
  if (!reader.Raw("quantization_config").empty()) reader.Refuse("quantization_config");
  RefuseOtherFeatures(is_flat ? reader : section);
  reader.Adopt("text_config", section);
  return config;
}

void RefuseOtherFeatures(ConfigReader& reader) {
  for (const std::string& key : reader.UnreadKeys()) {
    if (SoundsLikeFeature(key)) reader.Refuse(key);
  }
}

}  // namespace rankherd
