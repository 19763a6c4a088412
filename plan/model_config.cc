#include "plan/model_config.h"

#include <algorithm>
#include <array>

#include "absl/strings/match.h"
#include "common/file.h"
#include "common/status.h"
#include "plan/config_reader.h"
#include "plan/json_file.h"
#include "plan/rope.h"

namespace rankherd {
namespace {

// Configs also carry notes from the tools that wrote them, so an unknown key is refused only if its
// name suggests that it changes the computation.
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

void RequireFullAttention(ConfigReader& reader, const ModelConfig& config, bool is_qwen) {
  const nlohmann::json& layer_types = reader.Raw("layer_types");
  for (const nlohmann::json& type : layer_types) {
    if (type != "full_attention") reader.Refuse("layer_types", "only full_attention is");
  }
  if (!is_qwen) return;
  // Qwen configs name a window that is in use only from `max_window_layers` on, and only if asked.
  const bool has_window = !reader.Raw("sliding_window").is_null();
  const bool reaches_a_layer = reader.Raw("max_window_layers") < config.layers;
  if (reader.Flag("use_sliding_window") && has_window && reaches_a_layer && layer_types.is_null()) {
    reader.Refuse("use_sliding_window");
  }
}

ModelConfig ReadDecoder(ConfigReader& reader) {
  const nlohmann::json& type = reader.Raw("model_type");
  const bool llama = type == "llama";
  const bool qwen2 = type == "qwen2";
  const bool qwen3 = type == "qwen3";
  if (!llama && !qwen2 && !qwen3) reader.Refuse("model_type", "llama, qwen2 and qwen3 are");
  for (const nlohmann::json& name : reader.Raw("architectures")) {
    if (!name.is_string() || !name.get<std::string>().ends_with("ForCausalLM")) {
      reader.Refuse("architectures", "only causal language models are");
    }
  }

  // Fallbacks are those of transformers' config classes.
  ModelConfig config;
  config.vocab_size = reader.Size("vocab_size");
  config.hidden_size = reader.Size("hidden_size");
  config.intermediate_size = reader.Size("intermediate_size");
  config.layers = reader.Size("num_hidden_layers");
  config.heads = reader.Size("num_attention_heads");
  config.kv_heads = reader.Size("num_key_value_heads", config.heads);
  config.head_dim = reader.Size("head_dim", qwen3 ? 128 : config.hidden_size / config.heads);
  config.max_positions = reader.Size("max_position_embeddings", llama ? 2048 : 32768);
  config.norm_eps = reader.Positive("rms_norm_eps", 1e-6);
  config.tied_embeddings = reader.Flag("tie_word_embeddings");
  config.attention_output_bias = !qwen2 && reader.Flag("attention_bias");
  config.qkv_bias = qwen2 || config.attention_output_bias;
  config.mlp_bias = llama && reader.Flag("mlp_bias");
  config.qk_norm = qwen3;
  if (config.layers > 4096) reader.Refuse("num_hidden_layers", "up to 4096 are");
  if (config.heads % config.kv_heads != 0)
    reader.Fail("num_key_value_heads", "must divide num_attention_heads");
  if (config.head_dim % 2 != 0 || config.head_dim < 2 || config.head_dim > 4096) {
    reader.Fail("head_dim", "must be even, from 2 to 4096");
    return config;
  }
  config.rope = ReadRope(reader, config.head_dim, config.max_positions);

  reader.Only("hidden_act", "silu");
  reader.Only("attention_dropout", 0);
  reader.Only("is_causal", true);
  RequireFullAttention(reader, config, !llama);
  for (const std::string& key : reader.UnreadKeys()) {
    if (SoundsLikeFeature(key)) reader.Refuse(key);
  }
  return config;
}

// "path:line" of the last part of a dotted key, or just the path if the file lacks it.
std::string LocateKey(const fs::path& path, const std::string& key) {
  const std::string text = ReadFile(path, kMaxJsonBytes).value_or("");
  const size_t at = text.find(absl::StrCat("\"", key.substr(key.rfind('.') + 1), "\""));
  if (at == std::string::npos) return path.string();
  return absl::StrCat(path.string(), ":", 1 + std::ranges::count(text.substr(0, at), '\n'));
}

}  // namespace

absl::StatusOr<ModelConfig> ReadModelConfig(const fs::path& folder) {
  const fs::path path = folder / "config.json";
  RH_ASSIGN(nlohmann::json json, ReadJsonObject(path));
  ConfigReader reader(std::move(json));
  ModelConfig config = ReadDecoder(reader);
  if (const auto& problem = reader.problem()) {
    return Invalid(LocateKey(path, problem->key), ": ", problem->key, " ", problem->message);
  }
  return config;
}

}  // namespace rankherd
