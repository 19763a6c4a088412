// This file reads the config keys that all decoder families share.
#include <algorithm>
#include <array>

#include "absl/strings/match.h"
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
std::optional<int64_t> ReadPaddingToken(ConfigReader& reader, int64_t vocabulary) {
  const nlohmann::json& token = reader.Raw("pad_token_id");
  if (!token.is_number_integer() || token < -vocabulary || token >= vocabulary) return std::nullopt;
  return (token.get<int64_t>() + vocabulary) % vocabulary;
}

}  // namespace

ModelConfig ReadDecoder(ConfigReader& reader, const DecoderDefaults& defaults) {
  ModelConfig config;
  config.vocab_size = reader.Size("vocab_size");
  config.hidden_size = reader.Size("hidden_size");
  config.intermediate_size = reader.Size("intermediate_size");
  config.layers = reader.Size("num_hidden_layers");
  config.heads = reader.Size("num_attention_heads");
  config.kv_heads = reader.Size("num_key_value_heads", config.heads);
  config.head_dim =
      reader.Size("head_dim", defaults.head_dim.value_or(config.hidden_size / config.heads));
  config.max_positions = reader.Size("max_position_embeddings", defaults.max_positions);
  config.norm_eps = reader.Positive("rms_norm_eps", defaults.norm_eps);
  config.tied_embeddings = reader.Flag("tie_word_embeddings");
  config.padding_token = ReadPaddingToken(reader, config.vocab_size);
  if (config.layers > 4096) reader.Refuse("num_hidden_layers", "up to 4096 are");
  if (config.heads % config.kv_heads != 0)
    reader.Fail("num_key_value_heads", "must divide num_attention_heads");
  if (config.head_dim % 2 != 0 || config.head_dim < 2 || config.head_dim > 4096) {
    reader.Fail("head_dim", "must be even, from 2 to 4096");
    return config;
  }
  config.rope = ReadRope(reader, config.head_dim, config.max_positions, defaults.rope);

  reader.Only("hidden_act", "silu");
  reader.Only("attention_dropout", 0);
  reader.Only("is_causal", true);
  for (const nlohmann::json& type : reader.Raw("layer_types")) {
    if (type != "full_attention") reader.Refuse("layer_types", "only full_attention is");
  }
  return config;
}

void RefuseOtherFeatures(ConfigReader& reader) {
  for (const std::string& key : reader.UnreadKeys()) {
    if (SoundsLikeFeature(key)) reader.Refuse(key);
  }
}

}  // namespace rankherd
